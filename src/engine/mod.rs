//! A loaded model: loading, warmup, feeding one sequence, and batching several.

pub mod batching;
mod break_even;
mod costs;
mod generate;
mod load;
mod pass;
pub mod reply;
pub mod sampling;
mod setup;
pub mod speculation;
mod status;
mod warmup;

use std::iter::once;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use batching::{Limits, Runner};
pub use costs::{TokenCosts, measure_peaks};
pub use generate::{Generation, Generator};
pub use setup::Source;
pub use status::ExpertMap;
pub use warmup::{Reach, WarmupReport};

use crate::backend::{Devices, Routing};
use crate::error::{Result, fail};
use crate::ledger::Account;
use crate::model::{Caches, Model, Run};
use crate::placement::Plan;
use crate::residency::{Pager, Profile, Tally};

/// How far loading and warmup have come. Another thread may read it while they wait for the disk.
#[derive(Default)]
pub struct Meter {
    pub bytes: Arc<AtomicU64>,
    pub total_bytes: AtomicU64,
    pub experts: AtomicU64,
    pub total_experts: AtomicU64,
}

impl Meter {
    /// Forgets the bytes so far, for a step that has a progress of its own.
    pub fn restart(&self) {
        self.bytes.store(0, Ordering::Relaxed);
        self.total_bytes.store(0, Ordering::Relaxed);
    }
}

pub struct Engine {
    source: Source,
    plan: Plan,
    /// Before the pager, so that the cards have stopped copying when its memory goes.
    devices: Devices,
    model: Model,
    pager: Pager,
    profile: Profile,
    routings: [Routing; 2],
    caches: Caches,
    limits: Limits,
    /// The tokens that [`Engine::feed`] has given the first sequence. A scheduler keeps its own account.
    length: usize,
    /// Where its last run began.
    last_position: usize,
    /// Its routing, if that is being recorded: `[tokens, routed layers, top_k]`.
    trace: Option<Vec<u16>>,
    /// Declared last, so that the ledger gets the bytes back only after the memory has been freed.
    _account: Account,
}

impl Engine {
    pub fn source(&self) -> &Source {
        &self.source
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    pub fn vocabulary(&self) -> usize {
        self.model.vocabulary()
    }

    pub fn instruction_set(&self) -> &'static str {
        self.devices.cpu.instruction_set()
    }

    pub fn read_method(&self) -> &'static str {
        self.pager.method()
    }

    pub fn tally(&self) -> Tally {
        self.pager.tally()
    }

    /// The routing of every token in the sequence, if the settings asked for it.
    pub fn trace(&self) -> Option<&[u16]> {
        self.trace.as_deref()
    }

    pub fn save_profile(&self) {
        self.profile.save(self.pager.counts());
    }

    /// Has the next tokens follow the first `length`. Unless that is 0, restoring a state is left to the caller.
    pub fn seek(&mut self, length: usize) {
        self.length = length;
    }

    /// Appends `tokens`, which must be some, and returns the logits after the last.
    pub fn feed(&mut self, tokens: &[u32]) -> Result<&[f32]> {
        self.check_tokens(self.length, tokens)?;
        let mut last = 0;
        for batch in tokens.chunks(self.plan.layout.batch) {
            self.forward(batch, 1)?;
            last = batch.len() - 1;
        }
        self.logits(once(last..last + 1))
    }

    /// Appends `tokens`, and shows `visit` the index and the logits of each from `first_wanted` on.
    pub fn feed_each(
        &mut self,
        tokens: &[u32],
        first_wanted: usize,
        mut visit: impl FnMut(usize, &[f32]) -> Result<()>,
    ) -> Result<()> {
        self.check_tokens(self.length, tokens)?;
        let (batch_tokens, vocabulary, step) =
            (self.plan.layout.batch, self.vocabulary(), self.model.logit_rows());
        for (batch, start) in tokens.chunks(batch_tokens).zip((0..).step_by(batch_tokens)) {
            let skipped = first_wanted.saturating_sub(start).min(batch.len());
            self.forward(batch, (batch.len() - skipped).max(1))?;
            for first in (skipped..batch.len()).step_by(step) {
                let logits = self.logits(once(first..batch.len().min(first + step)))?;
                (start + first..)
                    .zip(logits.chunks(vocabulary))
                    .try_for_each(|(index, row)| visit(index, row))?;
            }
        }
        Ok(())
    }

    /// Appends `tokens` a batch at a time. Before each, the MTP block is given that batch's tokens one by one as if
    /// it had drafted them, and `visit` is shown its logits.
    pub fn draft_each(&mut self, tokens: &[u32], mut visit: impl FnMut(&[f32]) -> Result<()>) -> Result<()> {
        self.check_tokens(self.length, tokens)?;
        for batch in tokens.chunks(self.plan.layout.batch) {
            for (position, &token) in (self.length..).zip(batch) {
                self.draft(&[Run { sequence: 0, position, tokens: 1, pages: &[] }], &[token], &mut visit)?;
            }
            self.forward(batch, 1)?;
        }
        Ok(())
    }

    /// Refuses tokens that the model lacks, or has no room for after `length` others.
    fn check_tokens(&self, length: usize, tokens: &[u32]) -> Result<()> {
        let vocabulary = self.vocabulary();
        self.plan.check_length(if tokens.is_empty() { 0 } else { length + tokens.len() })?;
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocabulary) {
            fail!(Input, "there is no token {token}: this model's ids go from 0 to {}", vocabulary - 1);
        }
        Ok(())
    }

    /// Appends one batch. Logits can then be had for its last `wanted` tokens.
    fn forward(&mut self, tokens: &[u32], wanted: usize) -> Result<()> {
        let run = Run { sequence: 0, position: self.length, tokens: tokens.len(), pages: &[] };
        self.route(&[run], tokens, wanted).map(|()| self.length += tokens.len())
    }
}
