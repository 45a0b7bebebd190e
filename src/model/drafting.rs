//! What speculation asks of any model: room for drafted tokens, and rolling the rejected ones back.

use super::caches::{CacheKind, CacheRequest};
use super::{Caches, Model};
use crate::backend::{Batch, Devices, Run};
use crate::error::Result;
use crate::settings::CacheTypes;

#[derive(Clone, Copy, Debug, Default)]
pub struct Drafting {
    /// The most drafted tokens in one run. A sliding window's ring has room for a page of them.
    pub tokens: usize,
    /// Whether the MTP block is loaded.
    pub head: bool,
    /// The types of its KV cache.
    pub types: CacheTypes,
}

impl CacheRequest {
    /// Whether it belongs to a state that cannot be stepped backwards, and so has a checkpoint.
    pub(super) fn is_recurrent(&self) -> bool {
        matches!(self.kind, CacheKind::StateCheckpoint(_))
    }
}

impl Model {
    /// Whether rolling tokens back takes a checkpoint. It is false for a model that has no room for drafts.
    pub fn is_recurrent(&self) -> bool {
        self.cache_requests.iter().any(CacheRequest::is_recurrent)
    }

    /// Keeps the first `kept` tokens of the sequence's last run, and rolls the others back.
    /// [`Caches::allow_roll_back`] must have come before that run.
    pub fn keep(
        &self,
        devices: &mut Devices,
        caches: &mut Caches,
        sequence: usize,
        kept: usize,
    ) -> Result<()> {
        let positions = caches.end_roll_back(sequence);
        if kept >= positions.len() {
            return Ok(());
        }
        self.rewind(devices, caches, Run { sequence, position: positions.start, tokens: kept, pages: &[] })
    }

    /// Gives a sequence the recurrent states that it had after `kept`. That is the start of its last run which allowed
    /// for rolling back and had several tokens. Other runs may have followed that one.
    pub fn rewind(&self, devices: &mut Devices, caches: &Caches, kept: Run) -> Result<()> {
        let batch = Batch { runs: &[kept], ..Batch::default() };
        for (wired, stage) in self.blueprint.layers.iter().zip(&self.stages) {
            if let Some(op) = wired.layer.roll_back(caches) {
                devices.backend(stage.device).run(&[op], &batch);
            }
        }
        devices.flush()
    }
}
