//! The scheduler's part in prefill layer by layer. One request at a time has a long batch. Each round of the scheduler
//! does one of its steps and then an ordinary batch for the others, so those still decode, and a cancelled request
//! ends after one layer.

use super::{Runner, Scheduler, Slot};
use crate::error::Result;

#[derive(Clone, Copy)]
pub struct LongBatch {
    sequence: usize,
    tokens: usize,
    next_step: usize,
}

impl Scheduler {
    /// How many of a slot's next tokens would make a long batch, if any would.
    pub(super) fn long_batch_of(&self, slot: &Slot) -> Option<usize> {
        self.limits.long_batch_of(self.prefill_limit(slot)).filter(|_| slot.request.unscored.is_empty())
    }

    pub(super) fn is_in_long_batch(&self, slot: &Slot) -> bool {
        self.long_batch.is_some_and(|long| long.sequence == slot.sequence.id)
    }

    pub(super) fn abandon_long_batch(&mut self, runner: &mut impl Runner) {
        if self.long_batch.take().is_some() {
            runner.abandon_long_batch();
        }
    }

    /// Does the next step of the long batch, or else begins one for the shortest prompt that can have one. After the
    /// last step it makes the long batch the next batch, and returns true.
    pub(super) fn advance_long_batch(&mut self, runner: &mut impl Runner) -> Result<bool> {
        let begin = || {
            let candidates = self.slots.iter().filter_map(|slot| Some((slot, self.long_batch_of(slot)?)));
            let (slot, tokens) = candidates.min_by_key(|(slot, _)| slot.pending_tokens())?;
            Some(LongBatch { sequence: slot.sequence.id, tokens, next_step: 0 })
        };
        let Some(long @ LongBatch { sequence, tokens, next_step }) = self.long_batch.or_else(begin) else {
            return Ok(false);
        };
        self.long_batch = Some(LongBatch { next_step: next_step + 1, ..long });
        let slot =
            self.slots.iter().find(|slot| slot.sequence.id == sequence).expect("its request is running");
        let prompt = &slot.request.tokens[slot.sequence.length..][..tokens];
        if !runner.advance_long_batch(slot.run(0, tokens), prompt, next_step)? {
            return Ok(false);
        }
        self.long_batch = None;
        for slot in &mut self.slots {
            slot.batch_tokens = if slot.sequence.id == sequence { tokens } else { 0 };
        }
        Ok(true)
    }
}
