//! The scheduler's books on a draft model: which tokens each of its sequences has computed, and in which pages.
//!
//! The draft model does not follow the model's passes. It catches up on a request's tokens only when it is asked to
//! draft, so it costs nothing while drafts do not pay. A sequence keeps its tokens when its request ends, and the next
//! request in that sequence reuses the prefix that the two share.

use std::ops::Range;

use super::pass::with_runs;
use super::{Runner, Slot, shared_length};
use crate::backend::{Detail, Logits, PAGE};
use crate::error::Result;
use crate::model::{Head, Run};

/// The sizes that a draft model was set up for. Its context and its sequences are the model's.
#[derive(Clone, Copy, Debug)]
pub struct DraftLimits {
    pub batch: usize,
    pub pages: usize,
    pub vocabulary: usize,
    /// Whether it has a recurrent or sliding-window state, which can go back only by the tokens of one draft.
    pub has_state: bool,
    /// Whether that also takes a checkpoint.
    pub is_recurrent: bool,
}

impl DraftLimits {
    /// The fewest tokens in the first run of a draft. Only a run of several tokens leaves a checkpoint.
    fn shortest_first_run(self) -> usize {
        1 + usize::from(self.is_recurrent)
    }
}

#[derive(Default)]
struct Sequence {
    /// What it has computed, which may end in drafted tokens that were rejected.
    tokens: Vec<u32>,
    /// How many of those are known to be the present request's.
    shared: usize,
    pages: Vec<u32>,
    /// The fewest tokens to which its state can go back.
    floor: usize,
    /// The positions of the run that left the checkpoint.
    checkpoint: Range<usize>,
}

impl Sequence {
    /// How many of its tokens can stay if it is to draft after `tokens`.
    fn usable(&mut self, tokens: &[u32], limits: DraftLimits) -> usize {
        self.shared += shared_length(&self.tokens[self.shared..], &tokens[self.shared..]);
        let mut usable = self.shared.min(tokens.len().saturating_sub(limits.shortest_first_run()));
        if usable == self.tokens.len() || !limits.has_state {
            return usable;
        }
        let mut floor = self.floor;
        if limits.is_recurrent {
            usable = usable.min(self.checkpoint.end);
            floor = floor.max(self.checkpoint.start + 1);
        }
        if usable >= floor { usable } else { 0 }
    }

    fn truncate(&mut self, length: usize) {
        self.tokens.truncate(length);
        self.shared = self.shared.min(length);
        if length == 0 {
            self.floor = 0;
            self.checkpoint = 0..0;
        }
    }

    /// The run of its tokens from `position` on.
    fn run(&self, sequence: usize, position: usize) -> Run<'_> {
        let pages = &self.pages[..self.tokens.len().div_ceil(PAGE)];
        Run { sequence, position, tokens: self.tokens.len() - position, pages }
    }
}

pub struct DraftModel {
    limits: DraftLimits,
    /// The most tokens in a draft.
    most_tokens: usize,
    sequences: Vec<Sequence>,
    free_pages: Vec<u32>,
    /// The tokens of its present batch, and for each run, its position and the index of its last token.
    tokens: Vec<u32>,
    positions: Vec<usize>,
    last_tokens: Vec<usize>,
}

impl DraftModel {
    /// The heap's bytes for each position of each sequence, rounded up.
    pub const BYTES_PER_POSITION: u64 = 5;

    pub(super) fn new(limits: DraftLimits, sequences: usize, most_tokens: usize) -> Self {
        Self {
            limits,
            most_tokens,
            sequences: (0..sequences).map(|_| Sequence::default()).collect(),
            free_pages: (0..limits.pages as u32).rev().collect(),
            tokens: Vec::with_capacity(limits.batch),
            positions: Vec::with_capacity(sequences),
            last_tokens: Vec::with_capacity(sequences),
        }
    }

    /// Gives a sequence to a request that may grow to `max_length` tokens.
    pub(super) fn begin(&mut self, id: usize, max_length: usize) {
        let Sequence { tokens, shared, pages, .. } = &mut self.sequences[id];
        *shared = 0;
        tokens.reserve_exact(max_length.saturating_sub(tokens.len()));
        pages.reserve_exact(max_length.div_ceil(PAGE).saturating_sub(pages.len()));
    }

    /// How many of a request's `tokens` would have to be computed in batches of their own before it could draft.
    pub(super) fn backlog(&mut self, id: usize, tokens: &[u32]) -> usize {
        let pending = tokens.len() - self.sequences[id].usable(tokens, self.limits);
        if pending > self.most_tokens + 1 { pending } else { 0 }
    }

    /// Brings each slot that is to draft near enough to its last token, by at most one batch. If that or the pool does
    /// not suffice, the slot goes without a draft this time.
    pub(super) fn catch_up(&mut self, runner: &mut impl Runner, slots: &mut [Slot]) -> Result<()> {
        let shortest_run = self.limits.shortest_first_run();
        let mut room = self.limits.batch;
        for index in 0..slots.len() {
            let Slot { request, sequence, tokens_to_draft, .. } = &slots[index];
            if *tokens_to_draft == 0 {
                continue;
            }
            let tokens = &request.tokens;
            let id = sequence.id;
            self.roll_back(runner, id, tokens)?;
            let longest_run = room.min(self.most_tokens + 1);
            let pending = |model: &Self| tokens.len() - model.sequences[id].tokens.len();
            let can_draft = shortest_run <= longest_run.min(tokens.len())
                && self.extend(id, tokens.len() + tokens_to_draft - 1, slots);
            if can_draft && pending(self) > longest_run {
                let position = self.sequences[id].tokens.len();
                self.tokens.clear();
                self.append(id, tokens[position..tokens.len() - shortest_run].iter().take(self.limits.batch));
                runner.run(&[self.sequences[id].run(id, position)], &self.tokens, 1)?;
            }
            if can_draft && pending(self) <= longest_run {
                room -= pending(self);
            } else {
                slots[index].tokens_to_draft = 0;
            }
        }
        Ok(())
    }

    /// Drops what a sequence has computed beyond the prefix of `tokens` that it can use.
    fn roll_back(&mut self, runner: &mut impl Runner, id: usize, tokens: &[u32]) -> Result<()> {
        let sequence = &mut self.sequences[id];
        let usable = sequence.usable(tokens, self.limits);
        if self.limits.is_recurrent && (1..sequence.tokens.len()).contains(&usable) {
            let position = sequence.checkpoint.start;
            runner.rewind(Run { sequence: id, position, tokens: usable - position, pages: &[] })?;
        }
        sequence.truncate(usable);
        Ok(())
    }

    /// Gives a sequence the pages for `length` tokens, and returns whether there were enough. If need be, it takes
    /// those that the sequences of `slots` do not need, and all of the others'.
    fn extend(&mut self, id: usize, length: usize, slots: &[Slot]) -> bool {
        let missing = length.div_ceil(PAGE).saturating_sub(self.sequences[id].pages.len());
        for (other, sequence) in self.sequences.iter_mut().enumerate() {
            if self.free_pages.len() >= missing {
                break;
            }
            let slot = slots.iter().find(|slot| slot.sequence.id == other);
            let kept_tokens = slot.map_or(0, |slot| slot.request.tokens.len() + self.most_tokens);
            if sequence.tokens.len() > kept_tokens {
                // These are an earlier request's, and no draft has been made of them for the present one.
                sequence.truncate(0);
            }
            let kept_pages = kept_tokens.div_ceil(PAGE).min(sequence.pages.len());
            self.free_pages.extend(sequence.pages.drain(kept_pages..).rev());
        }
        let Some(first) = self.free_pages.len().checked_sub(missing) else { return false };
        self.sequences[id].pages.extend(self.free_pages.drain(first..).rev());
        true
    }

    /// Adds tokens to a sequence and to the present batch.
    fn append<'a>(&mut self, id: usize, tokens: impl Iterator<Item = &'a u32>) {
        let sequence = &mut self.sequences[id];
        for &token in tokens {
            sequence.tokens.push(token);
            // The model's vocabulary may be a little longer. Any token can stand in, since drafts are verified.
            self.tokens.push(if (token as usize) < self.limits.vocabulary { token } else { 0 });
        }
        sequence.floor = sequence.floor.max(sequence.tokens.len().saturating_sub(self.most_tokens));
    }

    /// Computes each slot's tokens up to the end of its draft so far, and gives `visit` the logits that follow, in order.
    pub(super) fn step<'a>(
        &mut self,
        runner: &mut impl Runner,
        slots: impl Iterator<Item = &'a Slot> + Clone,
        visit: impl FnMut(Logits),
    ) -> Result<()> {
        self.tokens.clear();
        self.positions.clear();
        self.last_tokens.clear();
        let is_recurrent = self.limits.is_recurrent;
        let leaves_checkpoint = |slot: &Slot| is_recurrent && slot.draft().is_empty();
        for slot in slots.clone() {
            let id = slot.sequence.id;
            let position = self.sequences[id].tokens.len();
            self.append(id, slot.request.tokens.iter().chain(slot.draft()).skip(position));
            self.positions.push(position);
            self.last_tokens.push(self.tokens.len() - 1);
            if leaves_checkpoint(slot) {
                runner.hold(id);
                self.sequences[id].checkpoint = position..slot.request.tokens.len();
            }
        }

        let ids = slots.clone().map(|slot| slot.sequence.id);
        let runs = ids.zip(&self.positions).map(|(id, &position)| self.sequences[id].run(id, position));
        let outputs = self.tokens.len() - self.last_tokens[0];
        let logits = if outputs == self.last_tokens.len() {
            let head = Head { rows: outputs, detail: Detail::Top };
            with_runs(runs, |runs| runner.run_to_logits(runs, &self.tokens, head))?
        } else {
            with_runs(runs, |runs| runner.run(runs, &self.tokens, outputs))?;
            runner.logits_at(&self.last_tokens, Detail::Top)?
        };
        logits.rows(self.limits.vocabulary).for_each(visit);

        for slot in slots.filter(|slot| leaves_checkpoint(slot)) {
            runner.keep(slot.sequence.id, self.sequences[slot.sequence.id].checkpoint.len())?;
        }
        Ok(())
    }
}
