//! The CPU back end. It computes straight from the file's bytes, wherever they are held.

mod attend;
mod buffers;
mod crew;
mod experts;
mod multiply;
mod recur;
mod sparse;
mod speed;
mod streams;
mod team;
#[cfg(test)]
mod tests;

use attend::{Attender, Blocks};
use buffers::Buffers;
use crew::{Crew, TILE_WORKSPACE};
use multiply::{Multiplier, NetworkJob, ProjectionJob};
use preheat_cpu::{Kernels, Unary, Weights};
pub use speed::{Peaks, kernel_speed};
use team::{Parts, Team, nth};

use super::{
    Activation, Attend, AttendPicked, Backend, Balance, Binary, Cache, Columns, DeltaNet, Exchange, Gated,
    Lines, Map, Matrix, MatrixShape, Need, Norm, Pick, Place, Pool, Projection, RopePairing, Rows, Turn,
    Unit, Vector,
};
use crate::error::Result;
use crate::gguf::Extent;
use crate::ledger::{Block, Item, Ledger};
use crate::size::KIB;
use crate::storage::DenseWeights;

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
    vectors: Vec<Vec<f32>>,
    /// Each is touched only as it fills.
    caches: Vec<(Block<u8>, Unit)>,
    buffers: Buffers,
    multiplier: Multiplier,
    attender: Attender,
}

impl Cpu {
    pub fn new(dense: DenseWeights, threads: Threads) -> Result<Self> {
        let crew = Crew {
            kernels: choose_kernels(threads.instruction_set.as_deref())?,
            team: Team::new(1, &[])?,
            nodes: threads.nodes.len().max(1),
            workspaces: Block::default(),
            workspace_floats: TILE_WORKSPACE,
        };
        Ok(Self {
            threads,
            crew,
            dense,
            caches: Vec::new(),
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
    preheat_cpu::AVAILABLE.iter().map(|set| set.name()).collect()
}

fn weights(shape: MatrixShape, bytes: &[u8]) -> Weights<'_> {
    Weights { kind: shape.kind, width: shape.width, bytes }
}

impl Backend for Cpu {
    fn matrix(&mut self, shape: MatrixShape, extent: Extent) -> Matrix {
        Matrix { id: self.dense.add(extent), shape }
    }

    fn made_matrix(&mut self, ledger: &mut Ledger, shape: MatrixShape, bytes: Vec<u8>) -> Matrix {
        ledger.count(Item::DenseWeights, shape.bytes());
        Matrix { id: self.dense.add_made(bytes), shape }
    }

    fn vector(&mut self, ledger: &mut Ledger, length: usize, values: Vec<f32>) -> Vector {
        ledger.count(Item::DenseWeights, (length * size_of::<f32>()) as u64);
        self.vectors.push(values);
        Vector { id: self.vectors.len() - 1, length }
    }

    fn scratch(&mut self, name: &'static str, count: usize, width: usize) -> Rows {
        self.buffers.scratch.declare(name, count, width)
    }

    fn cache(&mut self, ledger: &mut Ledger, unit: Unit, units: usize) -> Result<Cache> {
        let unit_bytes = match unit {
            Unit::Page(shape, types) => attend::page_bytes(shape, types),
            Unit::Lines(shape) => sparse::page_bytes(shape),
            Unit::State(shape) => recur::state_floats(shape) * size_of::<f32>(),
            Unit::Floats(floats) => floats * size_of::<f32>(),
        };
        self.caches.push((ledger.allocate(unit.item(), units.saturating_mul(unit_bytes))?, unit));
        Ok(Cache { id: self.caches.len() - 1, unit_bytes })
    }

    fn reserve(&mut self, need: Need) {
        match need {
            Need::Projection { matrix, tokens } => self.multiplier.reserve_input(matrix, tokens),
            Need::FeedForward { matrices, tokens } => self.multiplier.reserve_network(matrices, tokens),
            Need::Attention { shape, tokens } => self.crew.reserve(self.attender.reserve(shape, tokens)),
            Need::Lines { shape, tokens } => {
                self.crew.reserve(
                    self.attender.reserve(shape, tokens)
                        + preheat_cpu::sparse_attention::workspace_floats(shape.key_width),
                );
            }
            Need::DeltaNet(shape) => self.crew.reserve(recur::workspace_floats(shape)),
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

    fn layer_norm(&mut self, rows: Rows, Norm { weights, epsilon }: Norm, bias: Vector) {
        let (kernels, ([], [target])) = (self.crew.kernels, self.buffers.borrow([], [Some(rows)]));
        self.crew.each_row(target, rows.count, rows.width, |_, row| {
            let mean = row.iter().sum::<f32>() / row.len() as f32;
            row.iter_mut().for_each(|value| *value -= mean);
            kernels.rms_norm(row, &self.vectors[weights.id], epsilon);
            kernels.add_scaled(row, &self.vectors[bias.id], 1.0);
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

    fn project_heads(&mut self, input: Rows, matrix: Matrix, heads: usize, output: Rows) {
        let ([input], [output]) = self.buffers.borrow([input], [Some(output)]);
        self.multiplier.prepare(&mut self.crew, input, [matrix.shape].into_iter());
        let weights = weights(matrix.shape, self.dense.bytes(matrix.id));
        self.multiplier.project_heads(&mut self.crew, input, weights, heads, output);
    }

    fn binary(&mut self, how: Binary, from: Columns, to: Columns) {
        assert!(from.fit(to));
        let (kernels, ([source], [target])) =
            (self.crew.kernels, self.buffers.borrow([from.rows], [Some(to.rows)]));
        self.crew.each_row(target, to.rows.count, to.width, |index, row| {
            let source = &source[index * from.rows.width + from.start..][..from.width];
            kernels.binary(how, source, &mut row[to.start..][..to.width]);
        });
    }

    fn map(&mut self, how: Map, rows: Rows) {
        let (kernels, ([], [target])) = (self.crew.kernels, self.buffers.borrow([], [Some(rows)]));
        self.crew.each_row(target, rows.count, rows.width, |_, row| match how {
            Map::Weigh(weights) => kernels.binary(Binary::Multiply, &self.vectors[weights.id], row),
            Map::Scale(scale) => kernels.unary(Unary::Scale(scale), row),
            Map::SoftCap(cap) => kernels.unary(Unary::SoftCap(cap), row),
            Map::Sigmoid(factor) => kernels.unary(Unary::Sigmoid(factor), row),
            Map::Silu => kernels.unary(Unary::Silu, row),
            Map::Softplus => kernels.unary(Unary::Softplus, row),
            Map::Exp => kernels.unary(Unary::Exp, row),
            Map::SignedRoot => kernels.unary(Unary::SignedRoot, row),
        });
    }

    fn rope(&mut self, turns: [Turn; 2], angles: Rows, pairing: RopePairing) {
        let (kernels, angle_width, tokens) = (self.crew.kernels, angles.width, angles.count);
        for Turn { heads, norm, offset } in turns {
            let ([angles], [rows]) = self.buffers.borrow([angles], [Some(heads)]);
            let per_token = heads.count / tokens;
            self.crew.each_row(rows, heads.count, heads.width, |index, head| {
                if let Some(Norm { weights, epsilon }) = norm {
                    kernels.rms_norm(&mut head[..weights.length], &self.vectors[weights.id], epsilon);
                }
                kernels.rope(&mut head[offset..], &angles[nth(index / per_token, angle_width)], pairing);
            });
        }
    }

    fn attend(&mut self, call: &Attend) {
        let (cache, Unit::Page(shape, types)) = &mut self.caches[call.cache.id] else {
            unreachable!("attention has a cache of pages");
        };
        let listed = call.pages.list(call.keys);
        let ([queries, keys, values, listed], [output]) =
            self.buffers.borrow([call.queries, call.keys, call.values, listed], [Some(call.output)]);
        let (cache, blocks) =
            (bytemuck::cast_slice_mut(cache), Blocks::new(*shape, *types, call.pages, listed));
        attend::append(&mut self.crew, call, cache, blocks, keys, values);
        if !queries.is_empty() {
            let sinks = call.sinks.map(|sinks| &*self.vectors[sinks.id]);
            self.attender.attend(&mut self.crew, call, (cache, blocks), (queries, sinks), output);
        }
    }

    fn store_lines(&mut self, lines: Lines, first: usize, keys: Rows, values: Rows) {
        self.store_in_lines(lines, first, keys, values);
    }

    fn pick(&mut self, call: &Pick) {
        self.pick_blocks(call);
    }

    fn attend_picked(&mut self, call: &AttendPicked) {
        self.attend_to_picks(call);
    }

    fn pool(&mut self, call: &Pool) {
        self.pool_blocks(call);
    }

    fn balance(&mut self, how: &Balance, rows: Rows) {
        self.balance_rows(how, rows);
    }

    fn gather_streams(&mut self, streams: Rows, weights: Option<Columns>, output: Rows) {
        self.gather(streams, weights, output);
    }

    fn scatter_streams(&mut self, update: Rows, weights: Columns, streams: Rows) {
        self.scatter(update, weights, streams);
    }

    fn copy(&mut self, from: Place, to: Place, floats: usize) {
        const PIECE: usize = 4096;
        fn part((cache, _): &mut (Block<u8>, Unit), start: usize) -> &mut [f32] {
            &mut bytemuck::cast_slice_mut(cache)[start..]
        }
        let (from, to) = match (from, to) {
            (Place::Scratch(rows), Place::Cached(cache, start)) => {
                (self.buffers.get_mut(rows), part(&mut self.caches[cache.id], start))
            }
            (Place::Cached(cache, start), Place::Scratch(rows)) => {
                (part(&mut self.caches[cache.id], start), self.buffers.get_mut(rows))
            }
            (Place::Cached(source, from), Place::Cached(target, to)) => {
                let [source, target] =
                    self.caches.get_disjoint_mut([source.id, target.id]).expect("they differ");
                (part(source, from), part(target, to))
            }
            (Place::Scratch(_), Place::Scratch(_)) => unreachable!("rows are blended"),
        };
        let to = Parts::new(to);
        self.crew.each_index(floats.div_ceil(PIECE), PIECE, |piece| {
            let range = piece * PIECE..floats.min((piece + 1) * PIECE);
            // SAFETY: each piece goes to one task.
            unsafe { to.get_mut(range.clone()) }.copy_from_slice(&from[range]);
        });
    }

    fn delta_net(&mut self, call: &DeltaNet) {
        let state: &mut [f32] = bytemuck::cast_slice_mut(
            &mut self.caches[call.cache.id].0[nth(call.sequence, call.cache.unit_bytes)],
        );
        if call.is_start {
            state.fill(0.0);
        }
        let (history, matrices) = state.split_at_mut(recur::history_floats(call.shape));
        let ([inputs], [convolved]) = self.buffers.borrow([call.inputs], [Some(call.convolved)]);
        recur::convolve(&mut self.crew, call, &self.vectors[call.taps.id], history, inputs, convolved);
        let (inputs, [output]) =
            self.buffers.borrow([call.convolved, call.steps, call.strengths], [Some(call.output)]);
        let weights = call.step_weights.map(|pair| pair.map(|vector| &*self.vectors[vector.id]));
        recur::recur(&mut self.crew, call.shape, matrices, weights, inputs, output);
    }

    fn feed_forward(&mut self, input: Rows, matrices: Gated<Matrix>, activation: Activation, output: Rows) {
        let ([input], [output]) = self.buffers.borrow([input], [Some(output)]);
        self.multiplier.prepare(&mut self.crew, input, [matrices.gate.shape, matrices.up.shape].into_iter());
        let weights = matrices.map(|matrix| weights(matrix.shape, self.dense.bytes(matrix.id)));
        let job = NetworkJob { weights, biases: None, activation, tokens: None, first_output_row: 0 };
        self.multiplier.feed_forward(&mut self.crew, input, 1, |_| job, output);
    }

    fn exchange(&mut self, cache: Cache, first: usize, bytes: Exchange) -> Result<()> {
        let units = &mut self.caches[cache.id].0[first * cache.unit_bytes..];
        match bytes {
            Exchange::Save(bytes) => bytes.copy_from_slice(&units[..bytes.len()]),
            Exchange::Restore(bytes) => units[..bytes.len()].copy_from_slice(bytes),
        }
        Ok(())
    }
}

/// The kernels of the instruction set with this name, or of the fastest one.
fn choose_kernels(name: Option<&str>) -> Result<&'static dyn Kernels> {
    let Some(kernels) = preheat_cpu::choose(name) else {
        let name = name.unwrap_or_default();
        let names = instruction_sets().join(", ");
        crate::error::fail!(
            Input,
            "PREHEAT_ISA is {name:?}, which this CPU lacks; unset it, or choose one of {names}"
        )
    };
    Ok(kernels)
}
