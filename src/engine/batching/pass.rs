//! Runs one batch: makes the drafts, does the forward pass, and hands each request its logits.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use super::{Ending, Limits, Runner, Scheduler, Slot};
use crate::backend::cpu::ThreadPool;
use crate::backend::{Detail, Logits, PAGE};
use crate::engine::speculation::{DraftSource, DraftStats, PlannedPass, confident_token};
use crate::error::Result;
use crate::model::{Head, Run};
use crate::settings::{DraftSettings, MAX_SEQUENCES};
use crate::timeline;

/// Calls `work` with the runs as a slice, without allocating.
pub(super) fn with_runs<'a, T>(runs: impl Iterator<Item = Run<'a>>, work: impl FnOnce(&[Run<'a>]) -> T) -> T {
    let mut all = [Run { sequence: 0, position: 0, tokens: 0, pages: &[] }; MAX_SEQUENCES];
    let mut count = 0;
    for run in runs {
        all[count] = run;
        count += 1;
    }
    work(&all[..count])
}

impl Slot {
    pub(super) fn draft(&self) -> &[u32] {
        self.drafter.as_ref().map_or(&[], |drafter| &drafter.draft)
    }

    /// Describes a run of `tokens` that starts `offset` positions after the last computed token.
    pub(super) fn run(&self, offset: usize, tokens: usize) -> Run<'_> {
        let position = self.sequence.length + offset;
        let pages = &self.sequence.pages[..(position + tokens).div_ceil(PAGE)];
        Run { sequence: self.sequence.id, position, tokens, pages }
    }

    /// The tokens of the request that are in the present batch.
    fn batch_range(&self) -> Range<usize> {
        self.sequence.length..self.sequence.length + self.batch_tokens
    }

    /// The positions in the present batch whose logits score the next token of the prompt.
    fn scored_range(&self) -> Range<usize> {
        self.request.unscored.start..self.request.unscored.end.min(self.batch_range().end)
    }

    /// Gives the client one row of logits after another, for as long as it chooses the token that was drafted there.
    /// Returns how many drafted tokens were accepted.
    fn verify<'a>(&mut self, rows: impl Iterator<Item = Logits<'a>>, context: usize) -> usize {
        let _span = timeline::span("sample");
        let mut accepted = 0;
        for logits in rows {
            let Some(token) = self.request.client.next_token(logits) else {
                self.ending = Some(Ending::Done);
                break;
            };
            if self.request.tokens.len() == context {
                self.ending = Some(Ending::ContextFull);
                break;
            }
            self.request.tokens.push(token);
            let Some(drafter) = &mut self.drafter else { break };
            if !drafter.observe(&self.request.tokens, accepted) {
                break;
            }
            // A grammar may have started with that token. The next batch then gets all logits for it.
            if matches!(logits, Logits::Top(_)) && self.request.client.detail() == Detail::All {
                break;
            }
            accepted += 1;
        }
        accepted
    }
}

impl Scheduler {
    /// Gives each slot its draft. It is only called for a batch in which every slot decodes.
    fn draft(&mut self, runner: &mut impl Runner) -> Result<()> {
        let mut pass = PlannedPass::new(self.slots.len(), self.limits.logit_rows);
        for Slot { request, sequence, drafter, tokens_to_draft, .. } in &mut self.slots {
            let Some(drafter) = drafter else { continue };
            let length = request.tokens.len();
            let max_tokens =
                (self.limits.context - length).min(request.client.tokens_left().saturating_sub(1));
            if let Some(draft_model) = &mut self.draft_model {
                drafter.backlog = draft_model.backlog(sequence.id, &request.tokens);
            }
            let (source, wanted) = self.controller.choose(drafter, request.is_seeded, max_tokens, &mut pass);
            // If the pool has no page for the whole draft, the draft is shortened. No request is preempted for it.
            self.cache.extend(runner, sequence, length + wanted)?;
            let count = wanted.min(sequence.pages.len() * PAGE - length);
            drafter.source = source;
            match source {
                DraftSource::Lookup => drafter.draft_from_lookup(&request.tokens, count),
                DraftSource::Head | DraftSource::Model => *tokens_to_draft = count,
            }
        }
        if let Some(draft_model) = &mut self.draft_model {
            draft_model.catch_up(runner.draft_model(), &mut self.slots)?;
        }
        if let Some(settings) = self.limits.speculation.network() {
            while self.slots.iter().any(|slot| slot.tokens_to_draft > 0) {
                self.extend_drafts(runner, settings)?;
            }
        }
        Ok(())
    }

    /// Runs the MTP head or the draft model once, which adds a token to each draft that it still has to extend.
    fn extend_drafts(&mut self, runner: &mut impl Runner, settings: DraftSettings) -> Result<()> {
        let start = Instant::now();
        let vocabulary = self.limits.vocabulary;
        let drafting = self.slots.iter().filter(|slot| slot.tokens_to_draft > 0);
        let mut drafted = [None; MAX_SEQUENCES];
        let mut count = 0;
        let choose = |row: Logits| {
            // A draft model's vocabulary may be a little longer than the model's.
            let token = confident_token(row, settings.min_probability);
            drafted[count] = token.filter(|&token| (token as usize) < vocabulary);
            count += 1;
        };
        if let Some(draft_model) = &mut self.draft_model {
            draft_model.step(runner.draft_model(), drafting, choose)?;
        } else {
            self.tokens.clear();
            for slot in drafting.clone() {
                self.tokens.extend(slot.draft().last().or(slot.request.tokens.last()));
            }
            let visit = |logits: Logits| {
                logits.rows(vocabulary).for_each(choose);
                Ok(())
            };
            let runs = drafting.map(|slot| slot.run(slot.draft().len(), 1));
            with_runs(runs, |runs| runner.draft(runs, &self.tokens, Detail::Top, visit))?;
        }

        let drafting = self.slots.iter_mut().filter(|slot| slot.tokens_to_draft > 0);
        for (slot, token) in drafting.zip(drafted) {
            let drafter = slot.drafter.as_mut().expect("only a slot with a drafter asks for drafts");
            match token {
                Some(token) => {
                    drafter.draft.push(token);
                    slot.tokens_to_draft -= 1;
                }
                None => slot.tokens_to_draft = 0,
            }
            if slot.tokens_to_draft == 0 && drafter.draft.len() < settings.lengths.least {
                drafter.draft.clear();
            }
        }
        self.controller.measured.record_drafting(start.elapsed().as_secs_f64());
        Ok(())
    }

    /// Computes each slot's part of the batch, and marks the slots whose requests have ended.
    pub(super) fn run_pass(&mut self, runner: &mut impl Runner) -> Result<()> {
        let is_decode = self.slots.iter().all(|slot| slot.pending_tokens() == 1 && slot.batch_tokens == 1);
        if is_decode {
            self.draft(runner)?;
        }

        let start = Instant::now();
        self.tokens.clear();
        self.wanted.clear();
        let mut first_output = None;
        let mut detail = Detail::Top;
        let in_batch = self.slots.iter().filter(|slot| slot.batch_tokens > 0);
        for slot in in_batch.clone() {
            if !slot.scored_range().is_empty() {
                first_output.get_or_insert(self.tokens.len());
            }
            self.tokens.extend(&slot.request.tokens[slot.batch_range()]);
            let last = self.tokens.len() - 1;
            self.tokens.extend(slot.draft());
            if slot.batch_tokens == slot.pending_tokens() {
                first_output.get_or_insert(last);
                self.wanted.extend(last..self.tokens.len());
                if slot.request.client.detail() == Detail::All {
                    detail = Detail::All;
                }
            }
            if !slot.draft().is_empty() {
                runner.hold(slot.sequence.id);
            }
        }
        let outputs = first_output.map_or(1, |first| self.tokens.len() - first);
        let scores_a_prompt = in_batch.clone().any(|slot| !slot.scored_range().is_empty());
        let runs = in_batch.map(|slot| slot.run(0, slot.batch_tokens + slot.draft().len()));
        let thread_pool = runner.thread_pool();
        let logits = if self.wanted.len() == outputs && !scores_a_prompt {
            with_runs(runs, |runs| runner.run_to_logits(runs, &self.tokens, Head { rows: outputs, detail }))?
        } else {
            with_runs(runs, |runs| runner.run(runs, &self.tokens, outputs))?;
            self.score_prompts(runner)?;
            if self.wanted.is_empty() { Logits::All(&[]) } else { runner.logits_at(&self.wanted, detail)? }
        };
        let pass_time = start.elapsed();
        self.totals.batches += 1;
        self.totals.computed_tokens += self.tokens.len() as u64;

        self.sample(&thread_pool, logits);

        // Rolling back is a part of what a draft costs. Sampling is not, since it is done once for each token anyway.
        let start = Instant::now();
        self.commit_accepted(runner)?;
        if is_decode {
            let has_drafts = self.tokens.len() > self.slots.len();
            let seconds = (pass_time + start.elapsed()).as_secs_f64();
            self.controller.measured.record_pass(self.tokens.len(), has_drafts, seconds);
        }
        Ok(())
    }

    /// Has each request that has reached its last token choose the next, or verify its draft. They do so side by side.
    fn sample(&mut self, thread_pool: &ThreadPool, logits: Logits) {
        let Limits { vocabulary, context, .. } = self.limits;
        let verify = |slot: &mut Slot, first_row: usize| {
            let rows = logits.rows(vocabulary).skip(first_row).take(1 + slot.draft().len());
            slot.batch_tokens += slot.verify(rows, context);
        };
        let mut tasks = [const { Mutex::new(None) }; MAX_SEQUENCES];
        let mut count = 0;
        let mut next_row = 0;
        for slot in &mut self.slots {
            if slot.batch_tokens > 0 {
                slot.request.client.prefilled(slot.batch_range().end);
            }
            if slot.batch_tokens != slot.pending_tokens() {
                continue;
            }
            let first_row = next_row;
            next_row += 1 + slot.draft().len();
            if slot.request.client.needs_deep_stack() {
                verify(slot, first_row);
            } else {
                tasks[count] = Mutex::new(Some((slot, first_row)));
                count += 1;
            }
        }
        thread_pool.run(count, |task| {
            let task = tasks[task].lock().unwrap_or_else(PoisonError::into_inner).take();
            let (slot, first_row) = task.expect("each task runs once");
            verify(slot, first_row);
        });
    }

    /// Gives the requests that score their prompts the logits of their tokens in the batch, a few rows at a time.
    fn score_prompts(&mut self, runner: &mut impl Runner) -> Result<()> {
        let mut slot_start = 0;
        for slot in &mut self.slots {
            let index_in_batch = |position: usize| slot_start + position - slot.sequence.length;
            let indices: Vec<usize> = slot.scored_range().map(index_in_batch).collect();
            for indices in indices.chunks(self.limits.logit_rows) {
                for logits in runner.logits_at(indices, Detail::All)?.all().chunks(self.limits.vocabulary) {
                    let request = &mut slot.request;
                    request.unscored.start += 1;
                    request.client.scored(request.tokens[request.unscored.start], logits);
                }
            }
            slot_start += slot.batch_tokens + slot.draft().len();
        }
        Ok(())
    }

    /// Records the batch's tokens in the prompt cache, and rolls back the drafted tokens that were rejected.
    fn commit_accepted(&mut self, runner: &mut impl Runner) -> Result<()> {
        for slot in &mut self.slots {
            let tokens = &slot.request.tokens[slot.batch_range()];
            self.cache.record(&mut slot.sequence, tokens);
            if let Some(drafter) = &mut slot.drafter
                && !drafter.draft.is_empty()
            {
                runner.keep(slot.sequence.id, slot.batch_tokens)?;
                let drafts = DraftStats {
                    drafted: drafter.draft.len() as u64,
                    accepted: slot.batch_tokens as u64 - 1,
                };
                slot.request.client.verified(drafts);
                self.totals.drafts += drafts;
                drafter.draft.clear();
            }
        }
        Ok(())
    }
}
