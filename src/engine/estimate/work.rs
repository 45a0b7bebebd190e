//! What each stage of a plan reads and multiplies, and the time that takes at given speeds.

use std::collections::{BTreeMap, BTreeSet};

use preheat_quant::TensorType;

use super::gauge::Speeds;
use super::time::{Limit, Time};
use crate::backend::{Device, MatrixShape};
use crate::engine::Source;
use crate::gguf::Tensor;
use crate::ledger::{Item, Ledger};
use crate::model::Stage;
use crate::placement::Plan;
use crate::residency::Grid;

/// What a stage takes on the CPU beside its matrices. It has three or four barriers, after each of which nothing is
/// prefetched, and from 9 to 20 µs of serial work.
const CPU_STAGE_SECONDS: f64 = 30e-6;
/// The same on a card, for its small kernels. It is a guess, as is the next.
const GPU_STAGE_SECONDS: f64 = 10e-6;
/// The messages of a routed layer whose experts are not all on its own device.
const HAND_OFF_SECONDS: f64 = 30e-6;
/// The matrices' share of the time of a short prompt. The rest is attention, norms, routing and quantizing.
const MATRIX_SHARE_OF_PREFILL: f64 = 0.8;
/// The positions that a decoded token is taken to attend to, which is their mean in `bench`.
const DECODE_DEPTH: f64 = 64.0;

/// The dense matrices of a stage, and its routed experts.
struct StageWork {
    device: Device,
    is_head: bool,
    matrices: Vec<MatrixShape>,
    experts: Option<ExpertWork>,
}

struct ExpertWork {
    /// Those of one expert.
    matrices: Vec<MatrixShape>,
    /// The share of the layer's experts that the cards hold.
    vram_share: f64,
}

pub struct Work {
    stages: Vec<StageWork>,
    grid: Grid,
    /// The share of the experts that is in RAM or VRAM.
    pub(super) resident_share: f64,
    /// Each card that holds experts, with its share of all that cards hold.
    expert_cards: Vec<(usize, f64)>,
    /// The card to which prefill uploads experts, and whether it reads them where they lie instead.
    upload_card: Option<(usize, bool)>,
    /// What a token reads and writes of the caches on each device.
    cache_bytes: Vec<(Device, f64)>,
    /// The most tokens in a pass, and the most for which a layer's experts travel only once.
    batch: usize,
    long_batch: usize,
}

fn shape_of(tensor: &Tensor) -> MatrixShape {
    let width = tensor.shape.first().copied().unwrap_or(1) as usize;
    MatrixShape { kind: tensor.kind, width, rows: tensor.shape.iter().skip(1).product::<u64>() as usize }
}

fn bytes_of(matrices: &[MatrixShape]) -> f64 {
    matrices.iter().map(|matrix| matrix.bytes() as f64).sum()
}

/// The chance of each number of successes in `trials`, from none on.
fn binomial(trials: usize, chance: f64) -> impl Iterator<Item = f64> {
    let chance = chance.min(1.0 - f64::EPSILON);
    // Logarithms keep the first terms from vanishing.
    let mut logarithm = trials as f64 * (-chance).ln_1p();
    (0..=trials).map(move |successes| {
        let term = logarithm.exp();
        logarithm += ((trials - successes) as f64 / (successes + 1) as f64 * chance / (1.0 - chance)).ln();
        term
    })
}

impl Work {
    pub fn new(source: &Source, Plan { layout, price, resources, .. }: &Plan) -> Self {
        let grid = source.table.grid;
        let slots = &layout.gpus.slots;
        let cards = 0..price.gpus.len();
        // With a short context, the cards' KV pools hold experts too.
        let held_on = |card| (slots.count_on(card) + slots.lent_on(card)) as f64;
        let in_vram: f64 = cards.clone().map(held_on).sum();
        let beyond_host: f64 = cards.clone().filter(|&card| !slots.is_in_place(card)).map(held_on).sum();
        let is_allowed = |layer: usize| slots.layers.get(layer).is_some_and(|cards| cards.allowed != 0);
        let allowed_experts = (0..grid.layers).filter(|&layer| is_allowed(layer)).count() * grid.per_layer;

        let stage_work = |stage: &Stage| StageWork {
            device: stage.device,
            is_head: stage.block.is_none(),
            // A fused matrix is listed once for each of its parts.
            matrices: BTreeSet::from_iter(&stage.matrices)
                .into_iter()
                .filter_map(|name| source.files.gguf.tensor(name))
                .map(shape_of)
                .collect(),
            experts: stage.routed_layer.map(|layer| ExpertWork {
                matrices: source.table.layers[layer].matrices.into_array().into(),
                vram_share: if is_allowed(layer) { (in_vram / allowed_experts as f64).min(1.0) } else { 0.0 },
            }),
        };
        let cache_bytes = |ledger: &Ledger| {
            ledger.bytes(Item::KvCache) as f64 * DECODE_DEPTH / layout.context as f64
                + 2.0 * ledger.bytes(Item::RecurrentState) as f64
        };
        let devices = [Device::Cpu].into_iter().chain(cards.clone().map(Device::Gpu));
        let ledgers = [&price.host].into_iter().chain(&price.gpus);
        let upload_card = layout.gpus.roles.iter().position(|role| role.stream_slots > 0);
        Self {
            stages: price.stages.iter().filter(|stage| !stage.is_draft).map(stage_work).collect(),
            grid,
            resident_share: match grid.count() {
                count if count == 0 || resources.is_stored_in_memory => 1.0,
                count => ((layout.slots.count() as f64 + beyond_host) / count as f64).min(1.0),
            },
            expert_cards: cards
                .filter(|&card| held_on(card) > 0.0)
                .map(|card| (card, held_on(card) / in_vram))
                .collect(),
            upload_card: upload_card.map(|card| (card, slots.is_in_place(card))),
            cache_bytes: devices.zip(ledgers.map(cache_bytes)).filter(|(_, bytes)| *bytes > 0.0).collect(),
            batch: layout.batch,
            long_batch: layout.long_batch.max(layout.batch),
        }
    }

    pub(super) fn uses_card(&self, card: usize) -> bool {
        self.stages.iter().any(|stage| stage.device == Device::Gpu(card))
            || self.expert_cards.iter().any(|&(holder, _)| holder == card)
            || self.upload_card.is_some_and(|(streamer, _)| streamer == card)
    }

    pub(super) fn uses_cards(&self) -> bool {
        self.stages.iter().any(|stage| stage.device != Device::Cpu)
            || !self.expert_cards.is_empty()
            || self.upload_card.is_some()
    }

    pub(super) fn is_all_on_cards(&self) -> bool {
        let has_all = |experts: &ExpertWork| experts.vram_share >= 1.0;
        self.stages
            .iter()
            .all(|stage| stage.device != Device::Cpu && stage.experts.as_ref().is_none_or(has_all))
    }

    pub(super) fn reads_the_disk(&self) -> bool {
        self.resident_share < 1.0
    }

    /// The bytes of each type that a token uses.
    pub(super) fn bytes_by_type(&self) -> BTreeMap<TensorType, f64> {
        let mut bytes = BTreeMap::new();
        for stage in &self.stages {
            let dense = stage.matrices.iter().map(|matrix| (matrix, 1));
            let experts = stage.experts.iter().flat_map(|experts| &experts.matrices);
            for (matrix, count) in dense.chain(experts.map(|matrix| (matrix, self.grid.top_k))) {
                *bytes.entry(matrix.kind).or_default() += matrix.bytes() as f64 * count as f64;
            }
        }
        bytes
    }

    /// The mean over the routed layers. `hit_rate` gives it for the share of the experts that there is room for.
    pub(super) fn vram_hit_rate(&self, hit_rate: impl Fn(f64) -> f64) -> f64 {
        let layers = self.stages.iter().filter_map(|stage| stage.experts.as_ref());
        layers.clone().map(|layer| hit_rate(layer.vram_share)).sum::<f64>() / layers.count().max(1) as f64
    }

    /// The time of one token.
    pub(super) fn decode(&self, speeds: &Speeds, hit_rate: impl Fn(f64) -> f64) -> Time {
        let stage_time = |stage: &StageWork| {
            let experts = stage.experts.iter().map(|experts| {
                let rates = [self.resident_share, experts.vram_share].map(&hit_rate);
                self.decode_experts(speeds, experts, rates) + hand_off(stage.device, experts)
            });
            overhead(stage.device) + multiply(speeds, stage.device, &stage.matrices, 1.0, 1.0) + experts.sum()
        };
        let caches = self.cache_bytes.iter().map(|&(device, bytes)| match device {
            Device::Cpu => Time::of(Limit::Memory, bytes / speeds.memory),
            Device::Gpu(card) => Time::of(Limit::Gpu, bytes / speeds.cards[card].kernel.bytes_per_second),
        });
        self.stages.iter().map(stage_time).chain(caches).sum()
    }

    /// The cards, the CPU and the disk work at once, and the layer waits for the slowest. Which that is depends on the
    /// number of misses, so this is the mean over all numbers.
    fn decode_experts(
        &self,
        speeds: &Speeds,
        experts: &ExpertWork,
        [hit_rate, vram_hit_rate]: [f64; 2],
    ) -> Time {
        let on_cpu = multiply(speeds, Device::Cpu, &experts.matrices, 1.0, 1.0);
        let on_cards = self.on_expert_cards(speeds, experts, 1.0, 1.0);
        let bytes = bytes_of(&experts.matrices);
        let top_k = self.grid.top_k;
        let vram_share_of_hits = if hit_rate > 0.0 { (vram_hit_rate / hit_rate).min(1.0) } else { 0.0 };
        let time_with = |misses: usize| {
            let in_vram = (top_k - misses) as f64 * vram_share_of_hits;
            let computing = (on_cards * in_vram).beside(on_cpu * (top_k as f64 - in_vram));
            if misses == 0 {
                return computing;
            }
            // What is read also passes through RAM. The last miss's down matrix is computed after the disk is done.
            let arriving = Time::of(Limit::Memory, misses as f64 * bytes / speeds.memory);
            (computing + arriving).beside(read(speeds, misses as f64 * bytes) + on_cpu * (1.0 / 3.0))
        };
        binomial(top_k, 1.0 - hit_rate).enumerate().map(|(misses, chance)| time_with(misses) * chance).sum()
    }

    /// The time of a prompt of `tokens`.
    pub(super) fn prefill(&self, speeds: &Speeds, tokens: usize) -> Time {
        let passes = tokens.div_ceil(self.batch) as f64;
        let stage_time = |stage: &StageWork| {
            if stage.is_head {
                // Only the last token needs its logits.
                return multiply(speeds, stage.device, &stage.matrices, 1.0, 1.0);
            }
            let experts = stage.experts.iter().map(|experts| self.prefill_experts(speeds, experts, tokens));
            let dense = multiply(speeds, stage.device, &stage.matrices, passes, tokens as f64);
            overhead(stage.device) * passes + dense + experts.sum()
        };
        self.stages.iter().map(stage_time).sum()
    }

    fn prefill_experts(&self, speeds: &Speeds, experts: &ExpertWork, tokens: usize) -> Time {
        let Grid { per_layer, top_k, .. } = self.grid;
        // How many times the layer takes an expert, if batches of this size each take those that they choose.
        let fetches = |batch: usize| {
            let batches = tokens.div_ceil(batch) as f64;
            let unchosen = (1.0 - top_k as f64 / per_layer as f64).powf(tokens as f64 / batches);
            batches * per_layer as f64 * (1.0 - unchosen)
        };
        let passes = fetches(self.batch);
        let choices = (tokens * top_k) as f64;
        let travelling_bytes = fetches(self.long_batch) * bytes_of(&experts.matrices);

        let host_share = 1.0 - experts.vram_share;
        let held = self.on_expert_cards(speeds, experts, passes, choices) * experts.vram_share;
        let mut computing =
            held.beside(multiply(speeds, Device::Cpu, &experts.matrices, passes, choices) * host_share);
        if let Some((card, is_in_place)) = self.upload_card {
            let upload_bytes = if is_in_place { 0.0 } else { travelling_bytes * host_share };
            let link = Time::of(Limit::Link, upload_bytes / speeds.cards[card].link);
            let streamed =
                multiply(speeds, Device::Gpu(card), &experts.matrices, passes, choices) * host_share;
            computing = computing.or(link.beside(held + streamed));
        }
        computing.beside(read(speeds, travelling_bytes * (1.0 - self.resident_share)))
    }

    /// As [`multiply`], spread over the cards as the experts are. They work at once.
    fn on_expert_cards(&self, speeds: &Speeds, experts: &ExpertWork, passes: f64, tokens: f64) -> Time {
        let on_card = |&(card, share): &(usize, f64)| {
            multiply(speeds, Device::Gpu(card), &experts.matrices, passes, tokens) * share
        };
        // A token's few choices seldom spread evenly, so for decode the cards count as working in turn.
        let times = self.expert_cards.iter().map(on_card);
        if tokens > passes { times.fold(Time::default(), Time::beside) } else { times.sum() }
    }
}

/// The time to go through the matrices `passes` times, with `tokens` in all.
fn multiply(speeds: &Speeds, device: Device, matrices: &[MatrixShape], passes: f64, tokens: f64) -> Time {
    let time = |matrix: &MatrixShape| {
        let kernel =
            device.card().map_or_else(|| speeds.cpu_kernel(matrix.kind), |card| speeds.cards[card].kernel);
        let bytes = passes * matrix.bytes() as f64;
        // Going through a matrix pays for one token, and each further one adds only its products.
        let products = (tokens - passes).max(0.0) * matrix.width as f64 * matrix.rows as f64;
        let seconds =
            bytes / kernel.bytes_per_second + products / kernel.products_per_second / MATRIX_SHARE_OF_PREFILL;
        if device != Device::Cpu {
            return Time::of(Limit::Gpu, seconds);
        }
        let memory_seconds = (bytes / speeds.memory).min(seconds);
        Time::of(Limit::Memory, memory_seconds) + Time::of(Limit::Cpu, seconds - memory_seconds)
    };
    matrices.iter().map(time).sum()
}

fn read(speeds: &Speeds, bytes: f64) -> Time {
    Time::of(Limit::Disk, speeds.disk.map_or(0.0, |speed| bytes / speed))
}

fn overhead(device: Device) -> Time {
    match device {
        Device::Cpu => Time::of(Limit::Cpu, CPU_STAGE_SECONDS),
        Device::Gpu(_) => Time::of(Limit::Gpu, GPU_STAGE_SECONDS),
    }
}

fn hand_off(home: Device, experts: &ExpertWork) -> Time {
    let is_shared_out = if home == Device::Cpu { experts.vram_share > 0.0 } else { experts.vram_share < 1.0 };
    Time::of(Limit::Link, if is_shared_out { HAND_OFF_SECONDS } else { 0.0 })
}

#[cfg(test)]
mod tests;
