//! One forward pass over a batch, with the pager's work before and after it.

use std::ops::Range;

use super::Engine;
use super::batching::{Limits, Runner};
use crate::backend::Exchange;
use crate::error::Result;
use crate::model::{Part, Pass, Run, Steering};

impl Engine {
    /// A pass by the routers' own choice, which goes into the trace.
    pub(super) fn route(&mut self, runs: &[Run], tokens: &[u32], wanted: usize) -> Result<()> {
        let Some(mut trace) = self.trace.take() else {
            return self.pass(runs, tokens, wanted, Steering::Routers { trace: None });
        };
        let (position, width) = (runs[0].position, self.trace_width());
        trace.resize((position + tokens.len()) * width, 0);
        let steering = Steering::Routers { trace: Some(&mut trace[position * width..]) };
        let result = self.pass(runs, tokens, tokens.len(), steering);
        (self.trace, self.last_position) = (Some(trace), position);
        result
    }

    fn trace_width(&self) -> usize {
        self.source.table.grid.layers * self.source.table.grid.top_k
    }

    /// An engine that lists no pages has one sequence, which a scheduler must start afresh for each prompt. Its pages
    /// are then in order, as the model takes them to be.
    fn with_known_pages<'a>(&self, runs: &'a [Run<'a>], unlisted: &'a mut Option<Run<'a>>) -> &'a [Run<'a>] {
        match self.caches.capacity.lists_pages {
            true => runs,
            false => std::slice::from_ref(unlisted.insert(Run { pages: &[], ..runs[0] })),
        }
    }

    pub(super) fn pass(
        &mut self,
        runs: &[Run],
        tokens: &[u32],
        wanted: usize,
        steering: Steering,
    ) -> Result<()> {
        let natural = matches!(steering, Steering::Routers { .. });
        let Self { devices, pager, routings, .. } = self;
        let count = tokens.len();
        let mut pass = Pass { devices, pager, routings, steering, runs };
        let result = self.model.forward(&mut pass, &self.source.files, &self.caches, tokens, wanted);
        if result.is_err() {
            self.pager.abandon_batch();
        }
        // A file that changed is the cause of whatever else went wrong, so it is reported first.
        self.pager.finish_batch(natural.then_some(count)).and(result)?;
        self.pager.promote(&mut self.devices.gpus)
    }

    pub(super) fn logits(&mut self, tokens: impl IntoIterator<Item = Range<usize>>) -> Result<&[f32]> {
        let logits = self.model.logits(&mut self.devices, tokens)?;
        self.pager.check().map(|()| logits)
    }
}

impl Runner for Engine {
    fn limits(&self) -> Limits {
        self.limits
    }

    fn run(&mut self, runs: &[Run], tokens: &[u32], wanted: &[usize]) -> Result<&[f32]> {
        let from_first_wanted = wanted.first().map_or(1, |first| tokens.len() - first);
        self.route(self.with_known_pages(runs, &mut None), tokens, from_first_wanted)?;
        let stretches = wanted.chunk_by(|a, b| a + 1 == *b).map(|rows| rows[0]..rows[0] + rows.len());
        if wanted.is_empty() { Ok(&[]) } else { self.logits(stretches) }
    }

    fn exchange(&mut self, part: Part, bytes: Exchange) -> Result<()> {
        self.caches.exchange(&mut self.devices, part, bytes)
    }

    fn draft(
        &mut self,
        runs: &[Run],
        tokens: &[u32],
        visit: impl FnOnce(&[f32]) -> Result<()>,
    ) -> Result<()> {
        let mut unlisted = None;
        let (runs, steering) =
            (self.with_known_pages(runs, &mut unlisted), Steering::Routers { trace: None });
        let Self { devices, pager, routings, .. } = self;
        let mut pass = Pass { devices, pager, routings, steering, runs };
        let result = self.model.draft(&mut pass, &self.source.files, &self.caches, tokens).and_then(visit);
        if result.is_err() {
            self.pager.abandon_batch();
        }
        self.pager.finish_draft(tokens.len()).and(result)
    }

    fn hold(&mut self, sequence: usize) {
        self.model.hold(&mut self.caches, sequence);
    }

    fn keep(&mut self, sequence: usize, tokens: usize) -> Result<()> {
        let cells = (self.last_position + tokens) * self.trace_width();
        self.trace.iter_mut().for_each(|trace| trace.truncate(cells));
        self.model.keep(&mut self.devices, &mut self.caches, sequence, tokens)
    }
}
