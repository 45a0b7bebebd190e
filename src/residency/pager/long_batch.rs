//! What a long batch asks of the pager: each layer's experts in order, with the next ones read ahead.
//!
//! Its uses count only at its end. If they counted at once, the experts of its first layers would displace those that
//! it is about to need.

use super::Pager;
use crate::backend::{DeviceChoice, Gated, MAX_WAVE};
use crate::error::{GpuCause, Result};
use crate::residency::table::{ExpertId, Grid};

/// With so many uses of an average expert, nearly all are used, and so are read before the routing is known.
const USES_FOR_BLIND_READS: usize = 8;

#[derive(Default)]
pub struct LongBatch {
    tokens: usize,
    /// For each expert: its uses, and whether it had to be read.
    uses: Vec<u32>,
    was_missing: Vec<bool>,
    /// These count among all of the model's experts. The first is the next to read ahead, the second ends those whose
    /// uses are known, and the third ends those that the batch will take.
    next_ahead: usize,
    routed_end: usize,
    end: usize,
    taken: Vec<ExpertId>,
}

impl LongBatch {
    pub fn new(grid: Grid) -> Self {
        let count = grid.count();
        Self {
            uses: vec![0; count],
            was_missing: vec![false; count],
            taken: Vec::with_capacity(MAX_WAVE),
            ..Self::default()
        }
    }
}

impl Pager {
    /// Begins a long batch of `tokens`, which takes the experts of so many routed layers.
    pub fn begin_long_batch(&mut self, tokens: usize, layers: usize) {
        self.abandon_long_batch();
        self.long.tokens = tokens;
        self.long.end = layers * self.table.grid.per_layer;
    }

    /// Ends it, without counting its uses.
    pub fn abandon_long_batch(&mut self) {
        for expert in self.table.grid.ids().take(self.long.end) {
            self.policy.pass_over(expert);
        }
        let long = &mut self.long;
        long.uses[..long.end].fill(0);
        long.was_missing[..long.end].fill(false);
        long.taken.clear();
        long.next_ahead = 0;
        long.routed_end = 0;
        long.end = 0;
    }

    /// Ends it, once each of its chunks has been finished as a batch.
    pub fn finish_long_batch(&mut self) {
        for (expert, &uses) in self.table.grid.ids().zip(&self.long.uses).filter(|(_, uses)| **uses > 0) {
            self.policy.used_by_long_batch(expert, uses as usize, self.long.tokens);
            if let Some(vram) = &mut self.vram {
                vram.used(expert, uses as usize);
            }
        }
        self.abandon_long_batch();
    }

    /// Takes note of a layer's routing.
    pub fn count_long_uses(&mut self, layer: usize, choices: &[DeviceChoice]) -> Result<()> {
        let grid = self.table.grid;
        if choices.iter().any(|choice| choice.expert as usize >= grid.per_layer) {
            return Err(GpuCause::InvalidExpertChoice.into());
        }
        for choice in choices {
            self.long.uses[grid.id(layer, choice.expert).index()] += 1;
        }
        self.long.routed_end = (layer + 1) * grid.per_layer;
        Ok(())
    }

    /// Adds a layer's uses to the totals, once its experts have been taken.
    pub fn end_long_layer(&mut self, layer: usize) {
        let per_layer = self.table.grid.per_layer;
        for index in layer * per_layer..(layer + 1) * per_layer {
            let uses = u64::from(self.long.uses[index]);
            self.stats.uses += uses;
            self.stats.hits += if self.long.was_missing[index] { 0 } else { uses };
        }
    }

    /// Whether the long batch has to take `expert`, as far as is known.
    fn is_needed(&self, expert: ExpertId) -> bool {
        let may_be_used = expert.index() >= self.long.routed_end || self.long.uses[expert.index()] > 0;
        may_be_used && self.vram_slot(expert).is_none()
    }

    fn note_if_missing(&mut self, expert: ExpertId) {
        if !self.policy.has_slot(expert) {
            // A mapped expert needs no read if another process has left it in the page cache.
            self.long.was_missing[expert.index()] =
                self.store.is_arena() || self.is_cached(expert) != Some(true);
        }
    }

    /// Starts reading the next experts, as far as there is room. With `takes_all`, the long batch will take experts
    /// whether or not it uses them.
    pub fn read_ahead(&mut self, takes_all: bool) -> Result<()> {
        let Grid { per_layer, top_k, .. } = self.table.grid;
        let reads_blindly = takes_all || self.long.tokens * top_k >= USES_FOR_BLIND_READS * per_layer;
        let end = if reads_blindly { self.long.end } else { self.long.routed_end };
        self.poll()?;
        while self.long.next_ahead < end {
            let expert = ExpertId(self.long.next_ahead as u32);
            if self.is_needed(expert) {
                self.note_if_missing(expert);
                if !self.policy.read_ahead(expert) {
                    break;
                }
            }
            self.long.next_ahead += 1;
        }
        self.poll()
    }

    /// Whether another of a layer's experts can be taken before [`release_taken`](Self::release_taken).
    pub fn can_take(&self, layer: usize) -> bool {
        self.long.taken.len() < MAX_WAVE.min(self.policy.most_leases(self.table.grid.id(layer, 0)))
    }

    /// Leases the layer's first expert from `next` on that is needed, and waits until it is in memory. Returns its
    /// index, and moves `next` past it.
    pub fn take_next(&mut self, layer: usize, next: &mut u32) -> Result<Option<u32>> {
        let grid = self.table.grid;
        while (*next as usize) < grid.per_layer {
            let index = std::mem::replace(next, *next + 1);
            let expert = grid.id(layer, index);
            self.long.next_ahead = self.long.next_ahead.max(expert.index() + 1);
            if !self.is_needed(expert) {
                self.policy.pass_over(expert);
                continue;
            }
            self.note_if_missing(expert);
            self.policy.lease(expert);
            self.policy.layer_routed(layer);
            self.long.taken.push(expert);
            self.read_ahead(expert.index() >= self.long.routed_end)?;
            while self.policy.next_ready().is_none() {
                self.wait_for_one_read()?;
            }
            return Ok(Some(index));
        }
        Ok(None)
    }

    /// The matrices of an expert that has been taken.
    pub fn bytes_of(&self, layer: usize, index: u32) -> Gated<&[u8]> {
        let expert = self.table.grid.id(layer, index);
        let slot = self.policy.resident_slot(expert).expect("an expert that has been taken is resident");
        self.store.bytes(self.table.extents(expert), slot)
    }

    pub fn release_taken(&mut self) {
        for expert in self.long.taken.drain(..) {
            self.policy.release(expert);
        }
    }

    /// Whether an expert's memory may go to another once it has been released.
    pub fn may_evict(&self) -> bool {
        !self.holds_all
    }
}
