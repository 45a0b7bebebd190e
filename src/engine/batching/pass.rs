//! One batch: its drafts, the pass, and handing each request its logits.

use std::time::Instant;

use super::{Ending, Runner, Running, Scheduler};
use crate::backend::PAGE;
use crate::engine::speculation::{Drafts, Origin, Outlook, likeliest};
use crate::error::Result;
use crate::model::Run;
use crate::settings::MAX_SEQUENCES;

/// Calls `work` with the runs as a slice, without allocating.
fn with_runs<'a, T>(runs: impl Iterator<Item = Run<'a>>, work: impl FnOnce(&[Run<'a>]) -> T) -> T {
    let mut all = [Run { sequence: 0, position: 0, tokens: 0, pages: &[] }; MAX_SEQUENCES];
    let count = all.iter_mut().zip(runs).map(|(place, run)| *place = run).count();
    work(&all[..count])
}

impl Running {
    fn draft(&self) -> &[u32] {
        self.guesser.as_ref().map_or(&[], |guesser| &guesser.draft)
    }

    /// So many tokens, `ahead` of those that have been computed.
    fn run(&self, ahead: usize, tokens: usize) -> Run<'_> {
        let position = self.path.length + ahead;
        let pages = &self.path.pages[..(position + tokens).div_ceil(PAGE)];
        Run { sequence: self.path.sequence, position, tokens, pages }
    }

    /// Gives the client one row after another while it chooses what was drafted. Returns how many it took.
    fn verify<'a>(&mut self, rows: impl Iterator<Item = &'a [f32]>, context: usize) -> usize {
        let Self { task, guesser, ending, .. } = self;
        for (index, logits) in rows.enumerate() {
            match task.client.next_token(logits) {
                None => *ending = Some(Ending::Done),
                Some(_) if task.tokens.len() == context => *ending = Some(Ending::ContextFull),
                Some(token) => {
                    task.tokens.push(token);
                    if guesser.as_mut().is_some_and(|guesser| guesser.learn(&task.tokens, index)) {
                        continue;
                    }
                }
            }
            return index + 1;
        }
        unreachable!("the last row has no guess that could be right")
    }
}

impl Scheduler {
    /// Gives each request its draft. They all have a token in this batch, and nothing else is in it.
    fn draft(&mut self, runner: &mut impl Runner) -> Result<()> {
        let mut outlook = Outlook::new(self.running.len(), self.limits.logit_rows);
        for Running { task, path, guesser, from_head, .. } in &mut self.running {
            let Some(guesser) = guesser else { continue };
            let length = task.tokens.len();
            let most = (self.limits.context - length).min(task.client.tokens_left().saturating_sub(1));
            let (origin, wish) = self.controller.choose(guesser, task.is_seeded, most, &mut outlook);
            // No request is sent back for the sake of a guess.
            self.prompts.extend(runner, path, length + wish)?;
            let count = wish.min(path.pages.len() * PAGE - length);
            guesser.origin = origin;
            match origin {
                Origin::Lookup => guesser.copy(&task.tokens, count),
                Origin::Head => *from_head = count,
            }
        }

        let Some(head) = self.limits.speculation.head else { return Ok(()) };
        while self.running.iter().any(|running| running.from_head > 0) {
            let drafting = self.running.iter().filter(|running| running.from_head > 0);
            self.tokens.clear();
            self.tokens
                .extend(drafting.clone().filter_map(|each| each.draft().last().or(each.task.tokens.last())));
            let (runs, start) =
                (drafting.map(|running| running.run(running.draft().len(), 1)), Instant::now());
            let mut guesses = [None; MAX_SEQUENCES];
            let guess = |logits: &[f32]| {
                for (guess, row) in guesses.iter_mut().zip(logits.chunks(self.limits.vocabulary)) {
                    *guess = likeliest(row, head.least_probability);
                }
                Ok(())
            };
            with_runs(runs, |runs| runner.draft(runs, &self.tokens, guess))?;
            let drafting = self.running.iter_mut().filter(|running| running.from_head > 0);
            for (Running { guesser, from_head, .. }, guess) in drafting.zip(guesses) {
                let guesser = guesser.as_mut().expect("it chose the head");
                guesser.draft.extend(guess);
                *from_head = if guess.is_some() { *from_head - 1 } else { 0 };
                if *from_head == 0 && guesser.draft.len() < head.lengths.least {
                    guesser.draft.clear();
                }
            }
            self.controller.measured.head_took(start.elapsed().as_secs_f64());
        }
        Ok(())
    }

    /// Computes each running request's share, and marks those that have ended.
    pub(super) fn run_pass(&mut self, runner: &mut impl Runner) -> Result<()> {
        let is_decode = self.running.iter().all(|running| running.pending() == 1 && running.share == 1);
        if is_decode {
            self.draft(runner)?;
        }
        let (tokens, wanted, start) = (&mut self.tokens, &mut self.wanted, Instant::now());
        tokens.clear();
        wanted.clear();
        let sharing = self.running.iter().filter(|running| running.share > 0);
        for running @ Running { task, path, share, .. } in sharing.clone() {
            tokens.extend(task.tokens[path.length..][..*share].iter().chain(running.draft()));
            if *share == running.pending() {
                wanted.extend(tokens.len() - 1 - running.draft().len()..tokens.len());
            }
            if !running.draft().is_empty() {
                runner.hold(path.sequence);
            }
        }
        let runs = sharing.map(|running| running.run(0, running.share + running.draft().len()));
        let logits = with_runs(runs, |runs| Runner::run(&mut *runner, runs, tokens, wanted))?;
        let mut time = start.elapsed();
        self.totals.batches += 1;
        self.totals.computed_tokens += tokens.len() as u64;

        let mut rows = logits.chunks(self.limits.vocabulary);
        for running in self.running.iter_mut().filter(|running| running.share == running.pending()) {
            let count = 1 + running.draft().len();
            running.share += running.verify(rows.clone().take(count), self.limits.context) - 1;
            rows.nth(count - 1);
        }

        let start = Instant::now();
        for Running { task, path, share, guesser, .. } in &mut self.running {
            self.prompts.record(path, &task.tokens[path.length..][..*share]);
            if let Some(guesser) = guesser.as_mut().filter(|guesser| !guesser.draft.is_empty()) {
                runner.keep(path.sequence, *share)?;
                let drafts = Drafts { drafted: guesser.draft.len() as u64, accepted: *share as u64 - 1 };
                task.client.verified(drafts);
                self.totals.drafts += drafts;
                guesser.draft.clear();
            }
        }
        time += start.elapsed();
        if is_decode {
            let has_drafts = tokens.len() > self.running.len();
            self.controller.measured.pass_took(tokens.len(), has_drafts, time.as_secs_f64());
        }
        Ok(())
    }
}
