//! One forward pass over a batch, with the pager's work before and after it.

use std::ops::Range;
use std::sync::Arc;

use super::Engine;
use super::batching::{Limits, Runner};
use crate::backend::cpu::ThreadPool;
use crate::backend::{Detail, Exchange, Logits, PAGE};
use crate::error::Result;
use crate::model::{Caches, Head, Model, Part, Pass, Run};
use crate::moe::{RouterMode, Runtime};
use crate::timeline;

impl Engine {
    /// A pass in which the routers choose the experts. Their choices go into the trace, if one is kept.
    pub(super) fn route(
        &mut self,
        runs: &[Run],
        tokens: &[u32],
        outputs: usize,
        head: Option<Head>,
    ) -> Result<()> {
        if tokens.len() > self.limits.batch {
            return self.finish_long_batch(runs[0], tokens, head);
        }
        let Some(mut trace) = self.trace.take() else {
            return self.pass(runs, tokens, outputs, head, RouterMode::Natural { trace: None });
        };
        let position = runs[0].position;
        let width = self.trace_width();
        trace.resize((position + tokens.len()) * width, 0);
        // A trace needs every token to go through every router.
        let mode = RouterMode::Natural { trace: Some(&mut trace[position * width..]) };
        let result = self.pass(runs, tokens, tokens.len(), head, mode);
        self.trace = Some(trace);
        self.last_position = position;
        result
    }

    fn trace_width(&self) -> usize {
        self.source.table.grid.layers * self.source.table.grid.top_k
    }

    /// Drops the page table of a run if the caches have no room for one. Such an engine has one sequence, which a
    /// scheduler starts afresh for each prompt, so its pages are in order anyway.
    fn with_known_pages<'a>(&self, runs: &'a [Run<'a>], unlisted: &'a mut Option<Run<'a>>) -> &'a [Run<'a>] {
        if self.caches.capacity.lists_pages {
            runs
        } else {
            std::slice::from_ref(unlisted.insert(Run { pages: &[], ..runs[0] }))
        }
    }

    /// Runs a batch through the model. Logits can afterwards be had for its last `outputs` tokens.
    pub(super) fn pass(
        &mut self,
        runs: &[Run],
        tokens: &[u32],
        outputs: usize,
        head: Option<Head>,
        mode: RouterMode,
    ) -> Result<()> {
        self.reclaim_pages_of(runs)?;
        let files = Arc::clone(&self.source.files);
        let pass = Pass { files: &files, runs, tokens, outputs, head, second_text_starts: &[] };
        self.run_batch(tokens.len(), mode, |model, runtime, caches| model.forward(runtime, caches, &pass))
    }

    /// Has `work` take a batch of `tokens` to the end of the model, and does the pager's work after that.
    pub(super) fn run_batch(
        &mut self,
        tokens: usize,
        mode: RouterMode,
        work: impl FnOnce(&mut Model, &mut Runtime, &mut Caches) -> Result<()>,
    ) -> Result<()> {
        let _span = timeline::numbered("pass", tokens);
        // Only the routers' own choices count towards the experts' heat.
        let routed_tokens = matches!(mode, RouterMode::Natural { .. }).then_some(tokens);
        let result = self.with_runtime(tokens, mode, work);
        // A file that changed is the cause of whatever else went wrong, so it is reported first.
        self.pager.finish_batch(routed_tokens).and(result)?;
        self.pager.promote(&mut self.devices.gpus)
    }

    /// If `work` fails, the devices and the pager give up what it has left half done.
    pub(super) fn with_runtime(
        &mut self,
        tokens: usize,
        mode: RouterMode,
        work: impl FnOnce(&mut Model, &mut Runtime, &mut Caches) -> Result<()>,
    ) -> Result<()> {
        let Self { model, devices, pager, routings, caches, .. } = self;
        devices.cpu.use_threads_for(tokens);
        let result = work(model, &mut Runtime { devices, pager, routings, mode }, caches);
        if result.is_err() {
            devices.abandon_pass();
            pager.abandon_batch();
        }
        result
    }

    /// Takes the pages of these runs back from any experts that were lent them.
    pub(super) fn reclaim_pages_of(&mut self, runs: &[Run]) -> Result<()> {
        if self.devices.gpus.is_empty() {
            return Ok(());
        }
        let pages_of =
            |run: &Run| run.pages.iter().max().map_or(run.end().div_ceil(PAGE), |&last| last as usize + 1);
        self.pager.reclaim_pages(runs.iter().map(pages_of).max().unwrap_or(0), &mut self.devices.gpus)
    }

    /// The logits with which the last pass ended.
    pub(super) fn read_head(&mut self, head: Head) -> Result<Logits<'_>> {
        let logits = self.model.read_head(&mut self.devices, head)?;
        self.pager.check()?;
        Ok(logits)
    }

    pub(super) fn logits(
        &mut self,
        tokens: impl IntoIterator<Item = Range<usize>>,
        detail: Detail,
    ) -> Result<Logits<'_>> {
        let logits = self.model.logits(&mut self.devices, tokens, detail)?;
        self.pager.check()?;
        Ok(logits)
    }
}

impl Runner for Engine {
    fn limits(&self) -> Limits {
        self.limits
    }

    fn thread_pool(&self) -> ThreadPool {
        self.devices.cpu.thread_pool()
    }

    fn run(&mut self, runs: &[Run], tokens: &[u32], outputs: usize) -> Result<()> {
        self.route(self.with_known_pages(runs, &mut None), tokens, outputs, None)
    }

    fn run_to_logits(&mut self, runs: &[Run], tokens: &[u32], head: Head) -> Result<Logits<'_>> {
        self.route(self.with_known_pages(runs, &mut None), tokens, head.rows, Some(head))?;
        self.read_head(head)
    }

    fn advance_long_batch(&mut self, run: Run, tokens: &[u32], step: usize) -> Result<bool> {
        let run = if self.caches.capacity.lists_pages { run } else { Run { pages: &[], ..run } };
        self.long_step(run, tokens, false, step)
    }

    fn abandon_long_batch(&mut self) {
        self.pager.abandon_long_batch();
    }

    fn finish_promotions(&mut self) -> Result<()> {
        self.pager.finish_promotions(&mut self.devices.gpus)
    }

    fn logits_at(&mut self, indices: &[usize], detail: Detail) -> Result<Logits<'_>> {
        self.logits(indices.chunk_by(|a, b| a + 1 == *b).map(|rows| rows[0]..rows[0] + rows.len()), detail)
    }

    fn exchange(&mut self, part: Part, bytes: Exchange) -> Result<()> {
        if let Part::Page(page) = part {
            self.pager.reclaim_pages(page as usize + 1, &mut self.devices.gpus)?;
        }
        self.caches.exchange(&mut self.devices, part, bytes)
    }

    fn draft(
        &mut self,
        runs: &[Run],
        tokens: &[u32],
        detail: Detail,
        visit: impl FnOnce(Logits) -> Result<()>,
    ) -> Result<()> {
        let _span = timeline::numbered("draft", tokens.len());
        let mut unlisted = None;
        let runs = self.with_known_pages(runs, &mut unlisted);
        self.reclaim_pages_of(runs)?;
        let files = Arc::clone(&self.source.files);
        let result =
            self.with_runtime(tokens.len(), RouterMode::Natural { trace: None }, |model, runtime, caches| {
                model.draft(runtime, caches, &files, runs, tokens, detail).and_then(visit)
            });
        self.pager.finish_draft(tokens.len()).and(result)
    }

    fn draft_model(&mut self) -> &mut Self {
        self.draft_model.as_mut().expect("the limits have a draft model")
    }

    fn rewind(&mut self, kept: Run) -> Result<()> {
        self.model.rewind(&mut self.devices, &self.caches, kept)
    }

    fn hold(&mut self, sequence: usize) {
        self.caches.allow_roll_back(sequence);
    }

    fn keep(&mut self, sequence: usize, tokens: usize) -> Result<()> {
        let cells = (self.last_position + tokens) * self.trace_width();
        if let Some(trace) = &mut self.trace {
            trace.truncate(cells);
        }
        self.model.keep(&mut self.devices, &mut self.caches, sequence, tokens)
    }
}
