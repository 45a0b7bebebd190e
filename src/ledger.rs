//! The account of every allocation.
//!
//! Set-up code gets its memory from a [`Ledger`]. A dry one only counts, so the same code that loads a model
//! also plans it, and the two cannot disagree.

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use bytemuck::Pod;
use memmap2::{Advice, MmapMut, MmapOptions};

use crate::error::{Error, Result};
use crate::size::Size;

/// The unit in which memory is counted and direct reads are aligned.
pub const PAGE_BYTES: u64 = 4096;
/// One entry of a page table maps one page.
const PAGE_TABLE_ENTRY_BYTES: u64 = 8;

/// What memory is for: one line of the plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Item {
    DenseWeights,
    Experts,
    LookupTables,
    Padding,
    KvCache,
    RecurrentState,
    PromptCache,
    Scratch,
    DraftWeights,
    DraftCache,
    DraftScratch,
    Staging,
    Bookkeeping,
    Program,
    PageTables,
}

impl Item {
    pub fn name(self) -> &'static str {
        match self {
            Self::DenseWeights => "dense weights",
            Self::Experts => "experts",
            Self::LookupTables => "n-gram rows",
            Self::Padding => "padding",
            Self::KvCache => "KV cache",
            Self::RecurrentState => "recurrent state",
            Self::PromptCache => "prompt cache",
            Self::Scratch => "scratch",
            Self::DraftWeights => "draft weights",
            Self::DraftCache => "draft cache",
            Self::DraftScratch => "draft scratch",
            Self::Staging => "staging",
            Self::Bookkeeping => "bookkeeping",
            Self::Program => "program",
            Self::PageTables => "page tables",
        }
    }
}

#[derive(Clone, Debug)]
pub struct Ledger {
    dry: bool,
    huge_pages: bool,
    has_page_tables: bool,
    bytes: BTreeMap<Item, u64>,
}

impl Ledger {
    /// A ledger that counts, and hands out empty blocks.
    pub fn dry() -> Self {
        Self { dry: true, ..Self::real(false) }
    }

    /// A ledger that counts a GPU's memory.
    pub fn of_a_card() -> Self {
        Self { has_page_tables: false, ..Self::dry() }
    }

    /// A ledger that allocates. Huge pages are faster, but cannot be split finely between NUMA nodes.
    pub fn real(huge_pages: bool) -> Self {
        Self { dry: false, huge_pages, has_page_tables: true, bytes: BTreeMap::new() }
    }

    pub fn is_dry(&self) -> bool {
        self.dry
    }

    /// Records memory that comes from elsewhere: a mapped file, or the heap.
    pub fn count(&mut self, item: Item, bytes: u64) {
        let total = self.bytes.entry(item).or_default();
        *total = total.saturating_add(bytes);
    }

    /// Moves up to `bytes` from one line to another.
    pub fn transfer(&mut self, from: Item, to: Item, bytes: u64) {
        let source = self.bytes.entry(from).or_default();
        let moved = bytes.min(*source);
        *source -= moved;
        self.count(to, moved);
    }

    /// `length` zeroed values, aligned to a page, that take no memory until they are touched.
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
        let bytes = length.saturating_mul(size_of::<T>());
        self.count(item, bytes as u64 - padding_bytes);
        self.count(Item::Padding, padding_bytes + (bytes as u64).wrapping_neg() % PAGE_BYTES);
        if self.dry || bytes == 0 {
            return Ok(Block::default());
        }
        let map = MmapOptions::new().len(bytes).map_anon().map_err(|cause| {
            let (size, name) = (Size(bytes as u64), item.name());
            Error::Memory(format!("the system refused {size} for {name} ({cause}); lower --ram or -c"))
        })?;
        // Only advice: a kernel without huge pages refuses it, and loses nothing but speed.
        _ = map.advise(if self.huge_pages { Advice::HugePage } else { Advice::NoHugePage });
        Ok(Block { map: Some(map), values: PhantomData })
    }

    /// Every line that is not empty, page tables included.
    pub fn lines(&self) -> impl Iterator<Item = (Item, u64)> {
        let mapped_bytes = self.bytes.values().fold(0u64, |sum, &bytes| sum.saturating_add(bytes));
        let pages = if self.has_page_tables { mapped_bytes.div_ceil(PAGE_BYTES) } else { 0 };
        let tables = (Item::PageTables, pages * PAGE_TABLE_ENTRY_BYTES);
        self.bytes.iter().map(|(&item, &bytes)| (item, bytes)).chain([tables]).filter(|line| line.1 > 0)
    }

    pub fn bytes(&self, item: Item) -> u64 {
        self.lines().find(|line| line.0 == item).map_or(0, |line| line.1)
    }

    pub fn total_bytes(&self) -> u64 {
        self.lines().fold(0, |sum, line| sum.saturating_add(line.1))
    }
}

/// Memory from a [`Ledger`], used as a slice.
pub struct Block<T> {
    map: Option<MmapMut>,
    values: PhantomData<T>,
}

impl<T> Default for Block<T> {
    fn default() -> Self {
        Self { map: None, values: PhantomData }
    }
}

impl<T: Pod> Deref for Block<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        self.map.as_ref().map_or(&[], |map| bytemuck::cast_slice(map))
    }
}

impl<T: Pod> DerefMut for Block<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        self.map.as_mut().map_or(&mut [], |map| bytemuck::cast_slice_mut(map))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dry_ledger_counts_what_a_real_one_allocates() {
        let (mut dry, mut real) = (Ledger::dry(), Ledger::real(true));
        assert!(dry.allocate::<f32>(Item::Scratch, 1000).unwrap().is_empty());
        assert_eq!(*real.allocate::<f32>(Item::Scratch, 1000).unwrap(), [0.0; 1000]);
        let lines = [(Item::Padding, 96), (Item::Scratch, 4000), (Item::PageTables, 8)];
        assert!(dry.lines().eq(lines) && real.lines().eq(lines));
    }

    #[test]
    fn an_absurd_request_is_an_error() {
        let refusal = Ledger::real(true).allocate::<f32>(Item::KvCache, usize::MAX / 2).err().unwrap();
        assert!(refusal.to_string().contains("KV cache"));
    }
}
