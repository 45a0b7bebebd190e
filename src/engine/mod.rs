//! A loaded model: loading, warmup, feeding one sequence, and batching several.

pub mod batching;
mod break_even;
mod costs;
mod generate;
pub mod reply;
pub mod sampling;
mod setup;
pub mod speculation;
mod status;
mod warmup;

use std::iter::once;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use batching::{Limits, Runner};
pub use costs::{TokenCosts, measure_peaks};
pub use generate::{Generation, Generator};
pub use setup::Source;
pub use status::ExpertMap;
pub use warmup::{Reach, WarmupReport};

use crate::backend::gpu::Gpu;
use crate::backend::{Device, Devices, Exchange, Routing};
use crate::error::{Result, fail};
use crate::ledger::Ledger;
use crate::model::{Caches, Model, Part, Pass, Run, Steering};
use crate::os;
use crate::placement::Plan;
use crate::residency::{Pager, Profile, Store, Tally};
use crate::settings::{Settings, Tier};
use crate::storage::{self, Granularity, Mapping, Reader};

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
}

impl Engine {
    /// Reserves all that the plan lists, and reads the dense weights. The experts are left to [`Engine::warm`]
    /// or to their first use.
    pub fn load(source: Source, settings: &Settings, plan: Plan, meter: &Meter) -> Result<Self> {
        let (Source { files, table }, Plan { layout, resources, .. }) = (&source, &plan);
        let nodes: Vec<_> = resources.nodes.iter().map(|node| node.id).collect();
        let whole = layout.slots.holds_all() && nodes.len() <= 1;
        let mapping = match layout.tier {
            Tier::PageCache => Some(Arc::new(Mapping::new(
                files,
                if whole { Granularity::Huge } else { Granularity::Exact },
            )?)),
            Tier::Pinned => {
                files.announce_arena();
                None
            }
        };
        let mut ledger = Ledger::real(nodes.len() <= 1);
        let setup::Parts { mut devices, model, caches, routings, arena } =
            source.set_up(settings, resources, layout, mapping.clone(), &mut ledger)?;
        debug_assert!(ledger.lines().eq(plan.price.host.lines()));
        if !model.unknown_keys.is_empty() {
            tracing::warn!(
                "running without these keys, which preheat does not know: {:?}",
                model.unknown_keys
            );
        }

        let queue = storage::open_queue(files, mapping.as_ref(), settings.io, !nodes.is_empty())?;
        let reader = Reader::new(queue, files, nodes, Arc::clone(&meter.bytes));
        let store = arena.map(Store::Pinned).or(mapping.map(Store::PageCache)).expect("one for each tier");
        let (profile, counts) = Profile::open(&settings.profile, files, table)?;
        let mut pager = Pager::new(files, table, &layout.slots, store, reader, counts, !settings.no_prefetch);
        if devices.gpus.iter().any(Gpu::takes_experts) {
            pager.add_cards(&layout.slots, &layout.gpus.slots, &mut devices.gpus)?;
        }
        // The calling thread leads the team, and is pinned last so that no other inherits its CPUs.
        if let Some(Err(cause)) = resources.nodes.first().map(|node| os::pin_current_thread(&node.cpus)) {
            tracing::warn!("cannot keep threads on their NUMA nodes ({cause}); they run anywhere");
        }
        match settings.lock {
            true if layout.tier == Tier::PageCache && !layout.slots.holds_all() => {
                tracing::warn!("--mlock is ignored: a mapped model that does not fit has to give pages back");
            }
            true => pager.lock_with(devices.cpu.dense().region())?,
            false => {}
        }

        let is_pinned = layout.tier == Tier::Pinned;
        devices.break_even = break_even::find(&mut devices, settings, resources.threads, is_pinned)?;
        let gpu_bytes: u64 = devices.gpus.iter().map(Gpu::dense_bytes).sum();
        meter.total_bytes.fetch_add(devices.cpu.dense().total_bytes() + gpu_bytes, Ordering::Relaxed);
        devices.cpu.dense().load(files, pager.idle_reader()?)?;
        devices.gpus.iter_mut().try_for_each(|gpu| gpu.load(is_pinned, &meter.bytes))?;
        let trace =
            settings.trace.then(|| Vec::with_capacity(layout.context * table.grid.layers * table.grid.top_k));
        let limits = Limits {
            context: layout.context,
            batch: layout.batch,
            sequences: caches.capacity.sequences,
            pages: caches.capacity.pages(),
            page_bytes: caches.bytes(Part::Page(0)),
            state_bytes: caches.bytes(Part::State(0)),
            cache_bytes: setup::prompt_cache_bytes(settings, resources, &caches),
            vocabulary: model.vocabulary(),
            logit_rows: model.logit_rows(),
            speculation: settings.speculation,
            estimate: source.estimate(model.stages.iter().all(|stage| stage.device != Device::Cpu)),
        };
        Ok(Self {
            source,
            plan,
            devices,
            model,
            pager,
            profile,
            routings,
            caches,
            limits,
            length: 0,
            last_position: 0,
            trace,
        })
    }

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

    /// A pass by the routers' own choice, which goes into the trace.
    fn route(&mut self, runs: &[Run], tokens: &[u32], wanted: usize) -> Result<()> {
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

    fn pass(&mut self, runs: &[Run], tokens: &[u32], wanted: usize, steering: Steering) -> Result<()> {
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

    fn logits(&mut self, tokens: impl IntoIterator<Item = Range<usize>>) -> Result<&[f32]> {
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
