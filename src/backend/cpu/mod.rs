//! The CPU back end. It computes straight from the file's bytes, wherever they are held.

mod attend;
mod buffers;
mod crew;
mod kernels;
mod multiply;
mod simd;
mod speed;
mod team;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use attend::Attender;
use buffers::Buffers;
use crew::{Crew, TILE_WORKSPACE};
use kernels::Weights;
use multiply::{Multiplier, NetworkJob, ProjectionJob};
pub use speed::{Peaks, kernel_speed};
use team::{Team, nth};

use super::{
    Attend, AttentionShape, Backend, ExpertBatch, ExpertWork, Gated, KvCache, Matrix, MatrixShape, Need,
    Norm, Pairing, Projection, Rows, Site, Turn, Vector,
};
use crate::error::Result;
use crate::gguf::Extent;
use crate::ledger::{Block, Item, Ledger};
use crate::quant::TensorType;
use crate::settings::CacheTypes;
use crate::size::KIB;
use crate::storage::{DenseWeights, Files};

/// Matrices that may share an input in one call: queries, keys, values and a gate.
const MAX_PROJECTIONS: usize = 4;
/// What a compute thread touches of its stack: mostly the panel of a tiled multiplication.
const THREAD_STACK_BYTES: u64 = 256 * KIB;

/// The threads to compute with.
#[derive(Clone, Debug)]
pub struct Threads {
    pub count: usize,
    /// The CPUs of each NUMA node over which rows are split. If there are none, threads run anywhere.
    pub nodes: Vec<Vec<usize>>,
    /// An instruction set by name, in place of the fastest.
    pub instruction_set: Option<String>,
}

pub struct Cpu {
    threads: Threads,
    crew: Crew,
    dense: DenseWeights,
    files: Arc<Files>,
    vectors: Vec<Vec<f32>>,
    buffers: Buffers,
    multiplier: Multiplier,
    attender: Attender,
}

impl Cpu {
    pub fn new(files: &Arc<Files>, dense: DenseWeights, threads: Threads) -> Result<Self> {
        let crew = Crew {
            kernels: kernels::choose(threads.instruction_set.as_deref())?,
            team: Team::new(1, &[])?,
            nodes: threads.nodes.len().max(1),
            workspaces: Block::default(),
            workspace_floats: TILE_WORKSPACE,
        };
        Ok(Self {
            threads,
            crew,
            dense,
            files: Arc::clone(files),
            vectors: Vec::new(),
            buffers: Buffers::default(),
            multiplier: Multiplier::default(),
            attender: Attender::default(),
        })
    }

    pub fn instruction_set(&self) -> &'static str {
        self.crew.kernels.name()
    }

    /// The matrices, which must be loaded before the first operation.
    pub fn dense(&mut self) -> &mut DenseWeights {
        &mut self.dense
    }
}

/// The names of those that this CPU has, the fastest last.
pub fn instruction_sets() -> Vec<&'static str> {
    kernels::AVAILABLE.iter().map(|set| set.name()).collect()
}

fn weights(shape: MatrixShape, bytes: &[u8]) -> Weights<'_> {
    Weights { kind: shape.kind, width: shape.width, bytes }
}

impl Backend for Cpu {
    fn matrix(&mut self, shape: MatrixShape, extent: Extent) -> Matrix {
        Matrix { id: self.dense.add(extent), shape }
    }

    fn vector(
        &mut self,
        ledger: &mut Ledger,
        kind: TensorType,
        length: usize,
        extent: Extent,
    ) -> Result<Vector> {
        ledger.count(Item::DenseWeights, (length * size_of::<f32>()) as u64);
        self.vectors.push(if ledger.is_dry() {
            Vec::new()
        } else {
            self.files.read_floats(kind, length, extent)?
        });
        Ok(Vector { id: self.vectors.len() - 1, length })
    }

    fn scratch(&mut self, name: &'static str, count: usize, width: usize) -> Rows {
        self.buffers.scratch.declare(name, count, width)
    }

    fn kv_cache(
        &mut self,
        ledger: &mut Ledger,
        shape: AttentionShape,
        types: CacheTypes,
        context: usize,
    ) -> Result<KvCache> {
        self.attender.add_cache(ledger, shape, types, context)
    }

    fn reserve(&mut self, need: Need) {
        match need {
            Need::Projection { matrix, tokens } => self.multiplier.reserve_input(matrix, tokens),
            Need::FeedForward { matrices, tokens } => self.multiplier.reserve_network(matrices, tokens),
            Need::Attention { shape, tokens } => {
                let floats = self.attender.reserve(shape, tokens).next_multiple_of(16);
                self.crew.workspace_floats = self.crew.workspace_floats.max(floats);
            }
            Need::Transfer { .. } => {}
        }
    }

    fn commit(&mut self, ledger: &mut Ledger) -> Result<()> {
        let Threads { count, ref nodes, .. } = self.threads;
        self.dense.commit(ledger)?;
        self.buffers.commit(ledger)?;
        self.multiplier.commit(ledger)?;
        self.attender.commit(ledger)?;
        self.crew.workspaces = ledger.allocate(Item::Scratch, count * self.crew.workspace_floats)?;
        ledger.count(Item::Program, count as u64 * THREAD_STACK_BYTES);
        if !ledger.is_dry() {
            let cpus = (0..count).filter_map(|member| nodes.get(member * nodes.len() / count).cloned());
            self.crew.team = Team::new(count, &cpus.collect::<Vec<_>>())?;
        }
        Ok(())
    }

    fn write(&mut self, rows: Rows, fill: &mut dyn FnMut(&mut [f32]) -> Result<()>) -> Result<()> {
        fill(self.buffers.get_mut(rows))
    }

    fn read(&mut self, rows: Rows) -> Result<&[f32]> {
        Ok(self.buffers.get_mut(rows))
    }

    fn rms_norm(&mut self, input: Rows, Norm { weights, epsilon }: Norm, output: Rows) {
        let (kernels, weights, Rows { count, width, .. }) =
            (self.crew.kernels, &self.vectors[weights.id], output);
        if input == output {
            let ([], [rows]) = self.buffers.borrow([], [Some(output)]);
            return self.crew.each_row(rows, count, width, |_, row| kernels.rms_norm(row, weights, epsilon));
        }
        let ([input], [rows]) = self.buffers.borrow([input], [Some(output)]);
        self.crew.each_row(rows, count, width, |index, row| {
            row.copy_from_slice(&input[nth(index, width)]);
            kernels.rms_norm(row, weights, epsilon);
        });
    }

    fn add_scaled(&mut self, sums: Rows, values: Rows, scale: f32) {
        let (kernels, Rows { count, width, .. }) = (self.crew.kernels, sums);
        let ([values], [rows]) = self.buffers.borrow([values], [Some(sums)]);
        self.crew.each_row(rows, count, width, |index, row| {
            values
                .chunks(count * width)
                .for_each(|run| kernels.add_scaled(row, &run[nth(index, width)], scale));
        });
    }

    fn project(&mut self, input: Rows, projections: &[Projection]) {
        let outputs: [_; MAX_PROJECTIONS] = std::array::from_fn(|index| Some(projections.get(index)?.output));
        let ([input], outputs) = self.buffers.borrow([input], outputs);
        self.multiplier.prepare(&mut self.crew, input, projections.iter().map(|each| each.matrix.shape));
        self.multiplier.project(&mut self.crew, input, projections.len(), |index| {
            let Projection { matrix, scale, bias, .. } = projections[index];
            let bias = bias.map(|bias| &*self.vectors[bias.id]);
            ProjectionJob {
                weights: weights(matrix.shape, self.dense.bytes(matrix.id)),
                scale,
                bias,
                output: outputs[index],
            }
        });
    }

    fn rotate(&mut self, turns: [Turn; 2], head_width: usize, angles: Rows, pairing: Pairing) {
        let (kernels, angle_width, tokens) = (self.crew.kernels, angles.width, angles.count);
        for Turn { heads, norm } in turns {
            let ([angles], [rows]) = self.buffers.borrow([angles], [Some(heads)]);
            self.crew.each_row(rows, tokens, heads.width, |token, row| {
                if let Some(Norm { weights, epsilon }) = norm {
                    kernels.rms_norm(row, &self.vectors[weights.id], epsilon);
                }
                kernels.rotate(row, head_width, &angles[nth(token, angle_width)], pairing);
            });
        }
    }

    fn attend(&mut self, call: &Attend) {
        let ([queries, keys, values], [output]) =
            self.buffers.borrow([call.queries, call.keys, call.values], [Some(call.output)]);
        self.attender.append(&mut self.crew, call, keys, values);
        self.attender.attend(&mut self.crew, call, queries, output);
    }

    fn feed_forward(&mut self, input: Rows, matrices: Gated<Matrix>, output: Rows) {
        let ([input], [output]) = self.buffers.borrow([input], [Some(output)]);
        self.multiplier.prepare(&mut self.crew, input, [matrices.gate.shape, matrices.up.shape].into_iter());
        let weights = matrices.map(|matrix| weights(matrix.shape, self.dense.bytes(matrix.id)));
        let job = NetworkJob { weights, tokens: None, first_output_row: 0 };
        self.multiplier.feed_forward(&mut self.crew, input, 1, |_| job, output);
    }
}

impl Cpu {
    /// Prepares the input, once for all the waves of a layer.
    pub fn begin_experts(&mut self, batch: &ExpertBatch) {
        let matrices = [batch.matrices.gate, batch.matrices.up];
        self.multiplier.prepare(&mut self.crew, self.buffers.get_mut(batch.input), matrices.into_iter());
    }

    /// Runs the experts that are at hand. Their order and their split into waves do not change the result.
    pub fn run_experts(
        &mut self,
        &ExpertBatch { matrices, routing, input, outputs }: &ExpertBatch,
        wave: &[ExpertWork],
    ) {
        let ([input], [outputs]) = self.buffers.borrow([input], [Some(outputs)]);
        let job = |index: usize| {
            let (group, Gated { gate, up, down }) = (&routing.groups()[wave[index].group], wave[index].bytes);
            let weights = Gated {
                gate: weights(matrices.gate, gate),
                up: weights(matrices.up, up),
                down: weights(matrices.down, down),
            };
            NetworkJob { weights, tokens: Some(routing.tokens_of(group)), first_output_row: group.rows.start }
        };
        self.multiplier.feed_forward(&mut self.crew, input, wave.len(), job, outputs);
    }

    /// Adds up the weighted outputs of each token's experts that ran here, in the order of its choices.
    pub fn combine_experts(&mut self, batch: &ExpertBatch, output: Rows) {
        let (kernels, Rows { count, width, .. }) = (self.crew.kernels, output);
        let ([outputs], [rows]) = self.buffers.borrow([batch.outputs], [Some(output)]);
        self.crew.each_row(rows, count, width * batch.routing.choices_of(0).len(), |token, row| {
            row.fill(0.0);
            for choice in batch
                .routing
                .choices_of(token)
                .iter()
                .filter(|choice| batch.routing.site_of(choice) == Site::Cpu)
            {
                kernels.add_scaled(row, &outputs[nth(choice.row as usize, width)], choice.weight);
            }
        });
    }
}
