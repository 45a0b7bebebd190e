//! The memory behind the slots: the mapped file, or an arena of our own.

use std::sync::Arc;

use super::policy::Slot;
use super::slots::Slots;
use crate::backend::Gated;
use crate::error::Result;
use crate::gguf::Extent;
use crate::ledger::{Block, Item, Ledger};
use crate::storage::{self, Mapping, Target, Transfer, window_of};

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

    /// # Safety
    /// No read into `slot` may be under way while the result lives.
    pub unsafe fn bytes(&self, extents: Gated<Extent>, slot: Slot) -> Gated<&[u8]> {
        match self {
            Self::PageCache(mapping) => extents.map(|extent| mapping.bytes(extent)),
            Self::Pinned(arena) => arena.windows(extents, slot).map(|(extent, window)| {
                let skip = (extent.offset - window_of(extent).offset) as usize;
                // SAFETY: the window lies in the slot, and the caller rules out writers.
                unsafe { std::slice::from_raw_parts(window.add(skip), extent.bytes as usize) }
            }),
        }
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
