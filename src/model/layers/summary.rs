//! Makes one key for each block of positions, and stores it once the block is whole.

use super::{Piece, Projector, Recent, Step, Turning};
use crate::backend::{AttentionShape, Backend, Norm, Pool, Rows, Turn, Vector};
use crate::error::Result;
use crate::model::memory::{Memory, MemoryId};
use crate::model::{Loader, Run};

/// The names of a summary's tensors, and what it does that they do not say.
#[derive(Clone, Copy)]
pub struct SummaryConfig {
    pub ratio: usize,
    /// The matrix that makes each position's values, and the layer norm that they then go through.
    pub values: &'static str,
    pub layer_norm: Option<&'static str>,
    /// What the names of the gates' matrix and biases start with. Without gates, a block is its mean.
    pub gates: Option<&'static str>,
    /// Whether the block before goes into each too.
    pub overlaps: bool,
    /// The norm of the key.
    pub norm: Option<&'static str>,
    /// With a row for each block.
    pub turning: Turning,
}

impl SummaryConfig {
    /// The plain mean.
    pub fn new(ratio: usize, values: &'static str, turning: Turning) -> Self {
        Self { ratio, values, layer_norm: None, gates: None, overlaps: false, norm: None, turning }
    }
}

/// Values or gates: their last rows, and room for those together with a run's.
#[derive(Clone, Copy)]
struct Pooled {
    projector: Projector,
    recent: Recent,
    joined: Rows,
}

pub struct Summary {
    config: SummaryConfig,
    pub memory: MemoryId,
    values: Projector,
    layer_norm: Option<(Norm, Vector)>,
    /// The values and any gates, unless a block is one position.
    pooled: Vec<Pooled>,
    gate_biases: Option<Vector>,
    keys: Rows,
    norm: Option<Norm>,
}

impl Summary {
    /// `memory` is given the shape of a head of `heads` that share the key.
    pub fn load(
        loader: &mut Loader,
        block: usize,
        config: SummaryConfig,
        (heads, width): (usize, usize),
        memory: impl FnOnce(AttentionShape) -> Memory,
    ) -> Result<Self> {
        let (SummaryConfig { ratio, .. }, name) = (config, |part: &str| format!("blk.{block}.{part}"));
        let (halves, device) = (1 + usize::from(config.overlaps), loader.device());
        let (wide, span) = (halves * width, halves * ratio - 1);
        let values = loader.projector(&name(config.values), loader.width, wide, "summary values")?;
        let (mut projectors, mut gate_biases) = (vec![(values, "joined values")], None);
        if let Some(prefix) = config.gates.map(name) {
            let gates = loader.projector(&format!("{prefix}_gate"), loader.width, wide, "summary gates")?;
            projectors.push((gates, "joined gates"));
            gate_biases = Some(loader.vector(&format!("{prefix}_ape.weight"), &[wide, ratio])?);
        }
        let pooled = projectors.into_iter().filter(|_| ratio > 1).map(|(projector, scratch)| Pooled {
            projector,
            recent: Recent::new(loader, device, Memory::Floats, wide, span),
            joined: loader.devices.scratch(&[device], scratch, span + loader.batch, wide),
        });
        Ok(Self {
            config,
            values,
            pooled: pooled.collect(),
            gate_biases,
            memory: loader.remember(memory(AttentionShape::of_one_key(heads, width, width))),
            layer_norm: config.layer_norm.map(|part| loader.layer_norm(&name(part), wide)).transpose()?,
            keys: if ratio > 1 { loader.scratch("summaries", width) } else { values.rows },
            norm: config.norm.map(|part| loader.norm(&name(part), width)).transpose()?,
        })
    }

    pub fn store(&self, backend: &mut dyn Backend, step: Step, runs: &[Run]) {
        let (SummaryConfig { ratio, overlaps, turning, .. }, caches) = (self.config, step.batch.caches);
        let blocks_of = |run: &Run| run.position / ratio..(run.position + run.tokens) / ratio;
        let projections = [self.values, self.pooled.last().map_or(self.values, |last| last.projector)];
        let projections = projections.map(|projector| projector.of(step.input.count));
        backend.project(step.input, &projections[..self.pooled.len().max(1)]);
        if let Some((norm, bias)) = self.layer_norm {
            backend.layer_norm(projections[0].output, norm, bias);
        }

        let mut count = 0;
        for Piece { run, rows, .. } in step.pieces(runs, usize::MAX) {
            let blocks = blocks_of(run);
            let start = blocks.start.saturating_sub(overlaps.into()) * ratio;
            for &Pooled { projector, recent, joined } in &self.pooled {
                let own = projector.rows.slice(rows.clone());
                if !blocks.is_empty() {
                    recent.join(backend, caches, run, own, joined.take(run.position + run.tokens - start));
                }
                recent.keep(backend, caches, run.sequence, run.position, own);
            }
            if ratio > 1 && !blocks.is_empty() {
                let whole = |part: usize| self.pooled[part].joined.take(blocks.end * ratio - start);
                let (gates, output) = (
                    self.gate_biases.map(|biases| (whole(1), biases)),
                    self.keys.slice(count..count + blocks.len()),
                );
                backend.pool(&Pool { values: whole(0), gates, ratio, output });
            }
            count += blocks.len();
        }
        if count == 0 {
            return;
        }
        let mut keys = self.keys.take(count);
        turning.apply_to_one(
            backend,
            Turn { heads: keys, norm: self.norm, offset: turning.offset(keys.width) },
            0..count,
        );
        for run in runs.iter().filter(|run| !blocks_of(run).is_empty()) {
            let (blocks, lines) = (blocks_of(run), caches.get(self.memory).lines_of(run));
            backend.store_lines(lines, blocks.start, keys.take(blocks.len()), keys.take(blocks.len()));
            keys = keys.slice(blocks.len()..keys.count);
        }
    }
}
