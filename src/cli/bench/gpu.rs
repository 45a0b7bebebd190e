//! What `bench` reports of a test that ran on cards: how near their memory's speed it came, and what held it up.

use std::collections::BTreeSet;

use serde::Serialize;

use crate::backend::Device;
use crate::engine::Engine;
use crate::ledger::Item;
use crate::residency::PagerStats;
use crate::timeline::{Resource, Waits};

/// The running totals that a test is measured by.
#[derive(Clone, Copy)]
pub struct Totals {
    pub pager: PagerStats,
    waits: Waits,
}

impl Totals {
    /// The engine must run on the calling thread.
    pub fn now(engine: &Engine) -> Self {
        Self { pager: engine.pager_stats(), waits: Waits::so_far() }
    }
}

/// What a test did, over all its repetitions.
pub struct Extent {
    /// Each decoded token is one step, and so is each prompt.
    pub steps: usize,
    /// The mean length of the context.
    pub context: usize,
    pub seconds: f64,
}

#[derive(Serialize)]
pub struct GpuMeasurement {
    /// The share of the tokens' choices that found their expert on a card.
    pub vram_hit_rate: Option<f64>,
    /// The least bytes that the cards had to read, over the test's time.
    pub vram_bytes_per_second: f64,
    /// The time that reading those takes at the cards' rated bandwidth, as a share of the test's time.
    pub share_of_bandwidth: Option<f64>,
    pub seconds: f64,
    /// The parts of `seconds` in which the pass was waiting for each of these.
    pub cpu_seconds: f64,
    pub link_seconds: f64,
    pub disk_seconds: f64,
    pub card_seconds: f64,
}

impl GpuMeasurement {
    /// It is `None` if the engine has no cards. `before` are the totals from when the test started.
    pub fn new(engine: &Engine, before: Totals, extent: &Extent) -> Option<Self> {
        let plan = engine.plan();
        if plan.price.gpus.is_empty() {
            return None;
        }
        let after = Totals::now(engine);
        let hits = |card: usize| after.pager.vram.uses[card] - before.pager.vram.uses[card];
        let cards = 0..plan.price.gpus.len();
        let bytes: Vec<_> = cards.clone().map(|card| least_bytes(engine, card, hits(card), extent)).collect();
        // The cards work one after another on the dense layers, so their times add up.
        let in_use = bytes.iter().zip(&plan.resources.cards.budgets).filter(|(bytes, _)| **bytes > 0.0);
        let least_seconds: Option<f64> =
            in_use.map(|(bytes, budget)| Some(bytes / budget.card.as_ref()?.facts.peak_speed)).sum();
        let uses = after.pager.uses - before.pager.uses;
        let waited = |resource| (after.waits - before.waits).of(resource).as_secs_f64();
        Some(Self {
            vram_hit_rate: (uses > 0).then(|| cards.map(hits).sum::<u64>() as f64 / uses as f64),
            vram_bytes_per_second: bytes.iter().sum::<f64>() / extent.seconds,
            share_of_bandwidth: least_seconds
                .map(|least| least / extent.seconds)
                .filter(|share| share.is_finite()),
            seconds: extent.seconds,
            cpu_seconds: waited(Resource::Cpu),
            link_seconds: waited(Resource::Link),
            disk_seconds: waited(Resource::Disk),
            card_seconds: waited(Resource::Card),
        })
    }
}

/// In each step, a card reads its dense matrices, its part of the context, and each expert that was chosen, once.
fn least_bytes(engine: &Engine, card: usize, hits: u64, extent: &Extent) -> f64 {
    let plan = engine.plan();
    let source = engine.source();
    let stages =
        plan.price.stages.iter().filter(|stage| stage.device == Device::Gpu(card) && !stage.is_draft);
    // A fused matrix is listed once for each of its parts.
    let names = BTreeSet::from_iter(stages.flat_map(|stage| &stage.matrices));
    let matrices = names.into_iter().filter_map(|name| source.files.gguf.tensor(name));
    let dense_bytes: u64 = matrices.map(|tensor| tensor.extent.bytes).sum();
    let ledger = &plan.price.gpus[card];
    let context_bytes =
        ledger.bytes(Item::KvCache) as f64 * extent.context as f64 / plan.layout.context as f64;
    let steps = extent.steps as f64;
    let mean_expert_bytes = source.table.total_bytes() as f64 / source.table.grid.count().max(1) as f64;
    let expert_bytes = (hits as f64 * mean_expert_bytes).min(steps * ledger.bytes(Item::Experts) as f64);
    steps * (dense_bytes as f64 + context_bytes) + expert_bytes
}
