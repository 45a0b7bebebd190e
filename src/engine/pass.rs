//! One forward pass over a batch, with the pager's work before and after it.

use std::ops::Range;

use super::Engine;
use super::batching::{Limits, Runner};
use crate::backend::{Detail, Exchange, Logits};
use crate::error::Result;
use crate::model::{Head, Part, Pass, Run};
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
        let layers = 0..self.model.layer_count();
        let Some(mut trace) = self.trace.take() else {
            return self.pass(runs, tokens, outputs, layers, head, RouterMode::Natural { trace: None });
        };
        let position = runs[0].position;
        let width = self.trace_width();
        trace.resize((position + tokens.len()) * width, 0);
        // A trace needs every token to go through every router.
        let mode = RouterMode::Natural { trace: Some(&mut trace[position * width..]) };
        let result = self.pass(runs, tokens, tokens.len(), layers, head, mode);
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

    /// Runs a batch through some of the layers. Logits can afterwards be had for its last `outputs` tokens.
    pub(super) fn pass(
        &mut self,
        runs: &[Run],
        tokens: &[u32],
        outputs: usize,
        layers: Range<usize>,
        head: Option<Head>,
        mode: RouterMode,
    ) -> Result<()> {
        let _span = timeline::numbered("pass", tokens.len());
        // Only the routers' own choices count towards the experts' heat.
        let routed_tokens = matches!(mode, RouterMode::Natural { .. }).then_some(tokens.len());
        let Self { devices, pager, routings, .. } = self;
        let mut runtime = Runtime { devices, pager, routings, mode };
        let pass = Pass { files: &self.source.files, runs, tokens, outputs, layers, head };
        let result = self.model.forward(&mut runtime, &mut self.caches, &pass);
        if result.is_err() {
            self.pager.abandon_batch();
        }
        // A file that changed is the cause of whatever else went wrong, so it is reported first.
        self.pager.finish_batch(routed_tokens).and(result)?;
        self.pager.promote(&mut self.devices.gpus)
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

    fn run(&mut self, runs: &[Run], tokens: &[u32], outputs: usize) -> Result<()> {
        self.route(self.with_known_pages(runs, &mut None), tokens, outputs, None)
    }

    fn run_to_logits(&mut self, runs: &[Run], tokens: &[u32], head: Head) -> Result<Logits<'_>> {
        self.route(self.with_known_pages(runs, &mut None), tokens, head.rows, Some(head))?;
        let logits = self.model.read_head(&mut self.devices, head)?;
        self.pager.check()?;
        Ok(logits)
    }

    fn logits_at(&mut self, indices: &[usize], detail: Detail) -> Result<Logits<'_>> {
        self.logits(indices.chunk_by(|a, b| a + 1 == *b).map(|rows| rows[0]..rows[0] + rows.len()), detail)
    }

    fn exchange(&mut self, part: Part, bytes: Exchange) -> Result<()> {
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
        let Self { devices, pager, routings, .. } = self;
        let mut runtime = Runtime { devices, pager, routings, mode: RouterMode::Natural { trace: None } };
        let logits =
            self.model.draft(&mut runtime, &mut self.caches, &self.source.files, runs, tokens, detail);
        let result = logits.and_then(visit);
        if result.is_err() {
            self.pager.abandon_batch();
        }
        self.pager.finish_draft(tokens.len()).and(result)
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
