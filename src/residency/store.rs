//! The memory behind the slots: the mapped file, or an arena of our own.

use std::ops::Range;
use std::sync::Arc;

use super::policy::Slot;
use super::slots::Slots;
use crate::backend::Gated;
use crate::backend::gpu::{self, Card, PageLock};
use crate::error::Result;
use crate::gguf::Extent;
use crate::ledger::{Block, Item, Ledger};
use crate::storage::{self, Mapping, Target, Transfer, window_of};

/// An arena is page-locked in parts, so that a refusal leaves the earlier ones locked.
const FEWEST_LOCKS: usize = 8;
const LARGEST_LOCK_BYTES: usize = 1 << 30;

pub enum Store {
    /// A slot is only the right to keep an expert mapped.
    PageCache(Arc<Mapping>),
    Pinned(Arena),
}

pub struct Arena {
    /// Only `start` reaches it, since reads write to some slots while compute borrows others.
    _memory: Block<u8>,
    start: *mut u8,
    /// Where each slot begins, and then where the last ends.
    offsets: Vec<usize>,
}

// SAFETY: `start` points into memory that the arena owns.
unsafe impl Send for Arena {}

impl Arena {
    pub fn new(slots: &Slots, ledger: &mut Ledger) -> Result<Self> {
        let mut offsets = vec![0];
        for class in &slots.classes {
            let start = offsets[offsets.len() - 1];
            offsets.extend((1..=class.slots).map(|count| start + count * class.slot_bytes as usize));
        }
        let bytes = offsets[offsets.len() - 1];
        let mut memory = ledger.allocate_padded(Item::Experts, bytes, bytes as u64 - slots.expert_bytes())?;
        Ok(Self { start: memory.as_mut_ptr(), _memory: memory, offsets })
    }

    /// Each matrix with the address of its window. The windows follow each other in the slot.
    fn windows(&self, extents: Gated<Extent>, slot: Slot) -> Gated<(Extent, *mut u8)> {
        let mut end = self.offsets[slot.0 as usize];
        let windows = extents.map(|extent| {
            let start = end;
            end += window_of(extent).bytes as usize;
            (extent, self.start.wrapping_add(start))
        });
        assert!(end <= self.offsets[slot.0 as usize + 1]);
        windows
    }
}

impl Store {
    /// How to bring an expert into a slot. With `adopt`, an arena takes it from the page cache.
    pub fn transfers(&self, extents: Gated<Extent>, slot: Slot, adopt: bool) -> [Transfer; 3] {
        match self {
            Self::PageCache(_) => extents.map(|extent| Transfer { extent, target: Target::PageCache }),
            Self::Pinned(arena) => arena
                .windows(extents, slot)
                .map(|(extent, window)| Transfer { extent, target: Target::Memory { window, adopt } }),
        }
        .into_array()
    }

    /// Where the expert in `slot` lies. Only an arena's memory may be written to.
    pub fn memory(&self, extents: Gated<Extent>, slot: Slot) -> Gated<*mut [u8]> {
        match self {
            Self::PageCache(mapping) => {
                extents.map(|extent| std::ptr::from_ref(mapping.bytes(extent)).cast_mut())
            }
            Self::Pinned(arena) => arena.windows(extents, slot).map(|(extent, window)| {
                let skip = (extent.offset - window_of(extent).offset) as usize;
                std::ptr::slice_from_raw_parts_mut(window.wrapping_add(skip), extent.bytes as usize)
            }),
        }
    }

    /// # Safety
    /// No read into `slot` may be under way while the result lives.
    pub unsafe fn bytes(&self, extents: Gated<Extent>, slot: Slot) -> Gated<&[u8]> {
        // SAFETY: the memory is the store's, and the caller rules out writers.
        self.memory(extents, slot).map(|memory| unsafe { &*memory })
    }

    /// Page-locks an arena for the cards, in chunks of whole slots and for as far as the driver allows. Returns
    /// the locks and the addresses that they cover.
    ///
    /// # Safety
    /// The store must outlive the locks.
    pub unsafe fn page_lock(&self, card: &Card) -> (Vec<PageLock>, Range<usize>) {
        let Self::Pinned(Arena { start, offsets, .. }) = self else { return (Vec::new(), 0..0) };
        let (total, mut locks, mut done) = (offsets[offsets.len() - 1], Vec::new(), 0);
        let chunk_bytes = total.div_ceil(FEWEST_LOCKS).min(LARGEST_LOCK_BYTES);
        while done < total {
            let end = offsets[offsets.partition_point(|&offset| offset < total.min(done + chunk_bytes))];
            let chunk = std::ptr::slice_from_raw_parts_mut(start.wrapping_add(done), end - done);
            // SAFETY: the caller keeps the memory, and a copy stays within a slot.
            let Some(lock) = (unsafe { gpu::page_lock(card, chunk) }) else { break };
            locks.push(lock);
            done = end;
        }
        (locks, start.addr()..start.addr() + done)
    }

    pub fn evict(&self, extents: Gated<Extent>) {
        if let Self::PageCache(mapping) = self {
            extents.map(|extent| mapping.evict(extent));
        }
    }

    /// Asks the kernel whether the expert that was put in `slot` is in memory. `None` if it will not say.
    ///
    /// # Safety
    /// No read into `slot` may be under way.
    pub unsafe fn is_resident(&self, extents: Gated<Extent>, slot: Slot) -> Option<bool> {
        match self {
            Self::PageCache(mapping) => extents
                .into_array()
                .into_iter()
                .try_fold(true, |all, extent| Some(all && mapping.is_resident(extent)?)),
            Self::Pinned(_) => {
                // SAFETY: the caller's promise is the same.
                Some(unsafe { self.bytes(extents, slot) }.into_array().into_iter().all(storage::is_in_memory))
            }
        }
    }

    /// The memory to lock, so that the store stays in RAM.
    ///
    /// # Safety
    /// No read may be under way while the result lives.
    pub unsafe fn regions(&self) -> Vec<&[u8]> {
        match self {
            Self::PageCache(mapping) => mapping.regions().collect(),
            // SAFETY: that is the arena's memory, and the caller rules out writers.
            Self::Pinned(arena) => vec![unsafe {
                std::slice::from_raw_parts(arena.start, arena.offsets[arena.offsets.len() - 1])
            }],
        }
    }
}
