//! The record of every allocation.
//!
//! Set-up code gets its memory from a [`Ledger`], which lists what one model takes on one device. A dry ledger only
//! counts, so the same code that loads a model also plans it, and the two cannot disagree.
//!
//! A [`SharedLedger`] adds up all models of a process, on the host and on each card. Each loaded model has an
//! [`Account`] there, with a [`Balance`] of reserved and reclaimable bytes on each device.

mod balance;
mod item;
mod shared;

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

pub use balance::{Balance, Reclaimable};
use bytemuck::Pod;
pub use item::Item;
pub use shared::{Account, Entry, Pool, SharedLedger};

use crate::error::{BudgetCause, Result};
use crate::os::{self, AnonymousMemory};

/// A card's blocks are padded to this, so that a plan for VRAM does not depend on the host's page size.
const CARD_PAGE_BYTES: u64 = 4096;
/// One entry of a page table maps one page.
pub const PAGE_TABLE_ENTRY_BYTES: u64 = 8;

/// A card's share of the pool of KV pages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PagePool {
    pub pages: usize,
    /// A page of all of the card's layers together.
    pub page_bytes: u64,
}

impl PagePool {
    pub fn bytes(self) -> u64 {
        self.page_bytes.saturating_mul(self.pages as u64)
    }
}

/// What one model takes on one device, by purpose.
#[derive(Clone, Debug)]
pub struct Ledger {
    dry: bool,
    huge_pages: bool,
    page_bytes: u64,
    has_page_tables: bool,
    bytes: BTreeMap<Item, u64>,
    /// The part of [`Item::Experts`] that the model cannot run without.
    reserved_expert_bytes: u64,
    /// The part of all lines that is pages of the mapped files.
    mapped_bytes: u64,
    /// Addresses that need page tables although their pages are not resident.
    sparse_bytes: u64,
    /// The part of all lines that is a card's, and so needs none of the host's page tables.
    card_bytes: u64,
    /// On a card, the part of the KV caches that is taken page by page.
    pub page_pool: PagePool,
}

impl Ledger {
    /// A ledger that counts the host's memory, and hands out empty blocks.
    pub fn dry() -> Self {
        Self { dry: true, ..Self::real(false) }
    }

    /// A ledger that counts a GPU's memory.
    pub fn of_a_card() -> Self {
        Self { page_bytes: CARD_PAGE_BYTES, has_page_tables: false, ..Self::dry() }
    }

    /// A ledger that allocates the host's memory. Huge pages are faster, but cannot be split finely between NUMA
    /// nodes.
    pub fn real(huge_pages: bool) -> Self {
        Self {
            dry: false,
            huge_pages,
            page_bytes: os::page_bytes(),
            has_page_tables: true,
            bytes: BTreeMap::new(),
            reserved_expert_bytes: 0,
            mapped_bytes: 0,
            sparse_bytes: 0,
            card_bytes: 0,
            page_pool: PagePool::default(),
        }
    }

    pub fn is_dry(&self) -> bool {
        self.dry
    }

    /// Records memory that is allocated elsewhere, such as the heap.
    pub fn count(&mut self, item: Item, bytes: u64) {
        let total = self.bytes.entry(item).or_default();
        *total = total.saturating_add(bytes);
    }

    /// Records all that a card takes, in the ledger of the host whose memory it shares.
    pub fn count_card(&mut self, card: &Self) {
        card.lines().for_each(|(item, bytes)| self.count(item, bytes));
        self.card_bytes += card.total_bytes();
    }

    /// Records all that a draft model takes on the same device, on the draft's three lines.
    pub fn count_draft_model(&mut self, draft: &Self) {
        for (&item, &bytes) in &draft.bytes {
            let line = match item {
                Item::DenseWeights | Item::Experts | Item::LookupTables | Item::Padding => Item::DraftWeights,
                Item::KvCache | Item::RecurrentState => Item::DraftCache,
                _ => Item::DraftScratch,
            };
            self.count(line, bytes);
        }
        self.sparse_bytes += draft.sparse_bytes;
    }

    /// Records resident pages of the mapped files.
    pub fn count_mapped(&mut self, item: Item, bytes: u64) {
        self.count(item, bytes);
        self.mapped_bytes += bytes;
    }

    /// Records page tables for `bytes` of a mapping whose pages come and go. The kernel keeps a table when its pages go.
    pub fn count_page_tables_for(&mut self, bytes: u64) {
        self.sparse_bytes += bytes;
    }

    /// The part of the total that is pages of the mapped files.
    pub fn mapped_bytes(&self) -> u64 {
        self.mapped_bytes
    }

    /// Moves up to `bytes` from one line to another.
    pub fn transfer(&mut self, from: Item, to: Item, bytes: u64) {
        let source = self.bytes.entry(from).or_default();
        let moved = bytes.min(*source);
        *source -= moved;
        self.count(to, moved);
    }

    /// Records that the model needs this many bytes of expert slots to run at all. Further slots are reclaimable.
    pub fn reserve_experts(&mut self, bytes: u64) {
        self.reserved_expert_bytes = bytes;
    }

    /// Allocates `length` zeroed values, aligned to a page. They take no memory until they are touched.
    pub fn allocate<T: Pod>(&mut self, item: Item, length: usize) -> Result<Block<T>> {
        self.allocate_padded(item, length, 0)
    }

    /// As [`allocate`](Self::allocate), with `padding_bytes` of the block counted as padding.
    pub fn allocate_padded<T: Pod>(
        &mut self,
        item: Item,
        length: usize,
        padding_bytes: u64,
    ) -> Result<Block<T>> {
        let bytes = length.saturating_mul(size_of::<T>()) as u64;
        let rest_of_last_page = bytes.wrapping_neg() % self.page_bytes;
        self.count(item, bytes - padding_bytes);
        self.count(Item::Padding, padding_bytes + rest_of_last_page);
        if self.dry || bytes == 0 {
            return Ok(Block::default());
        }
        let memory = AnonymousMemory::new(bytes as usize, self.huge_pages).map_err(|cause| {
            BudgetCause::AllocationRefused { bytes, item: item.name(), cause: cause.to_string() }
        })?;
        Ok(Block { memory: Some(memory), values: PhantomData })
    }

    /// Every line that is not empty, page tables included.
    pub fn lines(&self) -> impl Iterator<Item = (Item, u64)> {
        let address_bytes = self.bytes.values().copied().fold(self.sparse_bytes, u64::saturating_add);
        let address_bytes = address_bytes.saturating_sub(self.card_bytes);
        let pages = if self.has_page_tables { address_bytes.div_ceil(self.page_bytes) } else { 0 };
        let page_tables = (Item::PageTables, pages * PAGE_TABLE_ENTRY_BYTES);
        let counted = self.bytes.iter().map(|(&item, &bytes)| (item, bytes));
        counted.chain([page_tables]).filter(|&(_, bytes)| bytes > 0)
    }

    pub fn bytes(&self, item: Item) -> u64 {
        self.lines().find(|&(each, _)| each == item).map_or(0, |(_, bytes)| bytes)
    }

    pub fn total_bytes(&self) -> u64 {
        self.lines().map(|(_, bytes)| bytes).fold(0, u64::saturating_add)
    }

    /// The KV caches of the model and of its drafter, which stay unused until tokens fill the context.
    pub fn context_bytes(&self) -> u64 {
        self.bytes(Item::KvCache).saturating_add(self.bytes(Item::DraftCache))
    }

    /// Divides the total into reserved and reclaimable bytes. Padding and page tables always count as reserved.
    pub fn balance(&self) -> Balance {
        Balance::new(self.total_bytes(), |kind| match kind {
            Reclaimable::Experts => self.bytes(Item::Experts).saturating_sub(self.reserved_expert_bytes),
            Reclaimable::SavedPrompts => self.bytes(Item::PromptCache),
        })
    }
}

/// Memory from a [`Ledger`], used as a slice.
pub struct Block<T> {
    memory: Option<AnonymousMemory>,
    values: PhantomData<T>,
}

impl<T> Default for Block<T> {
    fn default() -> Self {
        Self { memory: None, values: PhantomData }
    }
}

impl<T: Pod> Deref for Block<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        self.memory.as_ref().map_or(&[], |memory| bytemuck::cast_slice(memory))
    }
}

impl<T: Pod> DerefMut for Block<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        self.memory.as_mut().map_or(&mut [], |memory| bytemuck::cast_slice_mut(memory))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dry_ledger_counts_what_a_real_one_allocates_at_any_page_size() {
        for (page_bytes, padding_bytes) in [(4096, 96), (16_384, 12_384), (65_536, 61_536)] {
            let mut dry = Ledger { page_bytes, ..Ledger::dry() };
            let mut real = Ledger { page_bytes, ..Ledger::real(true) };
            assert!(dry.allocate::<f32>(Item::Scratch, 1000).unwrap().is_empty());
            assert_eq!(*real.allocate::<f32>(Item::Scratch, 1000).unwrap(), [0.0; 1000]);
            let lines = [(Item::Padding, padding_bytes), (Item::Scratch, 4000), (Item::PageTables, 8)];
            assert_eq!(Vec::from_iter(dry.lines()), lines);
            assert_eq!(Vec::from_iter(real.lines()), lines);
        }
    }

    #[test]
    fn an_absurd_request_is_an_error() {
        let refusal = Ledger::real(true).allocate::<f32>(Item::KvCache, usize::MAX / 2).err().unwrap();
        assert!(refusal.to_string().contains("KV cache"));
    }

    #[test]
    fn spare_expert_slots_give_way_before_saved_prompts_and_the_rest_is_reserved() {
        let mut ledger = Ledger::of_a_card();
        ledger.count(Item::DenseWeights, 1);
        ledger.count(Item::KvCache, 20);
        ledger.count(Item::PromptCache, 300);
        ledger.count(Item::Experts, 54_000);
        ledger.reserve_experts(4000);
        let balance = ledger.balance();
        assert_eq!(balance.reserved_bytes(), 4021);
        let order = [(Reclaimable::Experts, 50_000), (Reclaimable::SavedPrompts, 300)];
        assert_eq!(Vec::from_iter(balance.reclaimable()), order);
        assert_eq!(balance.total_bytes(), ledger.total_bytes());
    }
}
