//! Projections and feed-forward networks, over all threads.

use std::ops::Range;

use super::buffers::Output;
use super::pool::{SharedSlice, nth};
use super::workers::{MAX_JOBS, TOKEN_BLOCK, Workers};
use crate::backend::{Activation, Gated, MAX_WAVE, MatrixShape, Routing, Stage, Unary};
use crate::error::Result;
use crate::ledger::{Block, Item, Ledger};
use preheat_cpu::inputs::{GROUP, Inputs, SPAN, SPAN_GROUPS, Span};
use preheat_cpu::{Kernels, TILE_ROWS, Tile, Weights};

pub struct ProjectionJob<'a> {
    pub weights: Weights<'a>,
    pub scale: f32,
    pub bias: Option<&'a [f32]>,
    pub output: Output<'a>,
}

/// One feed-forward network, and the tokens that go through it.
#[derive(Clone, Copy)]
pub struct NetworkJob<'a> {
    pub weights: Gated<Weights<'a>>,
    pub biases: Gated<Option<&'a [f32]>>,
    pub activation: Activation,
    /// If each token's weight for an expert multiplies its gate projection: the routing, and that expert.
    pub gate_weights: Option<(&'a Routing, u32)>,
    /// Rows of the input, or `None` for all of them.
    pub tokens: Option<&'a [u32]>,
    pub first_output_row: usize,
}

/// Networks whose hidden activations fit in memory together.
struct Round<'a, F> {
    jobs: usize,
    /// Each one's first hidden row, and then the end of the last.
    starts: &'a [usize],
    job: F,
}

impl<F> Round<'_, F> {
    fn hidden_rows(&self, job: usize) -> Range<usize> {
        self.starts[job]..self.starts[job + 1]
    }
}

/// What multiplications need besides their inputs and outputs.
#[derive(Default)]
pub struct Matmul {
    sizes: Sizes,
    /// The numbers 0, 1, 2 and so on. They are the row indices of a multiplication that takes consecutive rows.
    identity_rows: Block<u32>,
    input_spans: Block<Span>,
    /// The hidden activations are in one of these two: quantized if the down matrix is, and otherwise as floats. With
    /// fewer whole tiles than threads, they are floats until all are there.
    hidden_spans: Block<Span>,
    hidden_floats: Block<f32>,
}

#[derive(Default)]
struct Sizes {
    tokens: usize,
    input_spans: usize,
    hidden_rows: usize,
    hidden_spans: usize,
    hidden_floats: usize,
}

impl Matmul {
    pub fn reserve_input(&mut self, matrix: MatrixShape, tokens: usize) {
        let sizes = &mut self.sizes;
        sizes.tokens = sizes.tokens.max(tokens);
        if matrix.kind.is_quantized() {
            sizes.input_spans = sizes.input_spans.max(tokens * matrix.width.div_ceil(SPAN));
        }
    }

    pub fn reserve_network(&mut self, Gated { gate, up, down }: Gated<MatrixShape>, tokens: usize) {
        self.reserve_input(gate, tokens);
        self.reserve_input(up, tokens);
        let sizes = &mut self.sizes;
        // One expert may get every token, and a whole wave of decode should go through at once.
        sizes.hidden_rows = sizes.hidden_rows.max(tokens).max(MAX_WAVE);
        match down.kind.is_quantized() {
            true => sizes.hidden_spans = sizes.hidden_spans.max(down.width.div_ceil(SPAN)),
            false => sizes.hidden_floats = sizes.hidden_floats.max(down.width),
        }
    }

    pub fn commit(&mut self, ledger: &mut Ledger, threads: usize) -> Result<()> {
        let sizes = &self.sizes;
        self.identity_rows = ledger.allocate(Item::Scratch, sizes.tokens.max(sizes.hidden_rows))?;
        self.identity_rows.iter_mut().zip(0..).for_each(|(cell, row)| *cell = row);
        self.input_spans = ledger.allocate(Item::Scratch, sizes.input_spans)?;
        self.hidden_spans = ledger.allocate(Item::Scratch, sizes.hidden_rows * sizes.hidden_spans)?;
        let hidden_floats = (sizes.hidden_rows * sizes.hidden_floats).max(threads * TILE_ROWS);
        self.hidden_floats = ledger.allocate(Item::Scratch, hidden_floats)?;
        Ok(())
    }

    /// Makes `input` the one that the next multiplications read, quantized if any of their matrices is.
    pub fn prepare(
        &mut self,
        workers: &mut Workers,
        input: &[f32],
        mut matrices: impl Iterator<Item = MatrixShape>,
    ) {
        let Some(MatrixShape { width, .. }) = matrices.find(|matrix| matrix.kind.is_quantized()) else {
            return;
        };
        let kernels = workers.kernels;
        let spans = SharedSlice::new(&mut self.input_spans);
        workers.each_index(input.len() / width, width, |row| {
            // SAFETY: each row goes to one task.
            kernels
                .quantize(&input[nth(row, width)], unsafe { spans.get_mut(nth(row, width.div_ceil(SPAN))) });
        });
    }

    pub fn project<'a>(
        &self,
        workers: &mut Workers,
        input: &[f32],
        jobs: usize,
        job: impl Fn(usize) -> ProjectionJob<'a> + Sync,
    ) {
        let kernels = workers.kernels;
        let width = job(0).weights.width;
        let spans = &*self.input_spans;
        let identity_rows = &*self.identity_rows;
        let tokens = input.len() / width;
        let mut rows = [0; MAX_WAVE];
        for (index, rows) in rows[..jobs].iter_mut().enumerate() {
            *rows = job(index).weights.rows();
        }
        let tiling = workers.tiling(job(0).weights, rows.iter().sum(), tokens);
        workers.each_tile(
            jobs,
            tiling,
            |index| (rows[index], tokens),
            |run, [tiles, _]| {
                let ProjectionJob { weights, scale, bias, output } = job(run.job);
                let inputs =
                    Inputs { floats: input, spans, width, row_indices: &identity_rows[run.tokens.clone()] };
                for (rows, ahead) in run.tiles(weights, |index| job(index).weights) {
                    kernels.multiply(weights.part(&rows), inputs, tiles, ahead);
                    if scale != 1.0 {
                        kernels.unary(Unary::Scale(scale), tiles.as_flattened_mut());
                    }
                    add_bias(kernels, tiles, bias, &rows);
                    // SAFETY: this task alone has these columns of these tokens.
                    unsafe { output.store_tiles(kernels, tiles, run.tokens.start, rows) };
                }
            },
        );
    }

    /// `weights` are those of all the heads, which take the rows of `input` in turn.
    pub fn project_heads(
        &self,
        workers: &mut Workers,
        input: &[f32],
        weights: Weights,
        heads: usize,
        output: Output,
    ) {
        let kernels = workers.kernels;
        let spans = &*self.input_spans;
        let width = weights.width;
        let size = (weights.rows() / heads, input.len() / width / heads);
        let tiling = workers.tiling(weights, weights.rows(), size.1);
        for first in (0..heads).step_by(MAX_JOBS) {
            let matrix_of = |job: usize| weights.part(&nth(first + job, size.0));
            workers.each_tile(
                MAX_JOBS.min(heads - first),
                tiling,
                |_| size,
                |run, [tiles, _]| {
                    let row_indices = &mut [0; TOKEN_BLOCK][..run.tokens.len()];
                    for (row, token) in row_indices.iter_mut().zip(run.tokens.clone()) {
                        *row = (token * heads + first + run.job) as u32;
                    }
                    let inputs = Inputs { floats: input, spans, width, row_indices };
                    let matrix = matrix_of(run.job);
                    for (rows, ahead) in run.tiles(matrix, matrix_of) {
                        kernels.multiply(matrix.part(&rows), inputs, tiles, ahead);
                        for (&row, tile) in row_indices.iter().zip(&*tiles) {
                            // SAFETY: this task alone has these columns of these rows.
                            let cells = unsafe { output.cells(row as usize, rows.clone()) };
                            cells.copy_from_slice(&tile[..rows.len()]);
                        }
                    }
                },
            );
        }
    }

    /// Runs networks of one shape, as many at once as their hidden rows have room for.
    ///
    /// A network may run in two stages if it is the only job, and no other network runs between them.
    pub fn feed_forward<'a>(
        &mut self,
        workers: &mut Workers,
        input: &[f32],
        jobs: usize,
        job: impl Fn(usize) -> NetworkJob<'a> + Sync,
        stage: Stage,
        output: Output,
    ) {
        let mut first = 0;
        while first < jobs {
            let mut starts = [0; MAX_WAVE + 1];
            let mut count = 0;
            for NetworkJob { weights, tokens, .. } in (first..jobs).map(&job) {
                let end = starts[count] + tokens.map_or(input.len() / weights.gate.width, <[u32]>::len);
                if count > 0 && end > self.sizes.hidden_rows {
                    break;
                }
                count += 1;
                starts[count] = end;
            }
            let round = Round { jobs: count, starts: &starts[..=count], job: |index| job(first + index) };
            if stage != Stage::Down {
                self.activate(workers, input, &round);
            }
            if stage != Stage::GateAndUp {
                self.project_down(workers, &round, output);
            }
            first += count;
        }
    }

    /// Joins gate and up into each job's hidden rows, in the form that its down matrix takes.
    fn activate<'a>(
        &mut self,
        workers: &mut Workers,
        input: &[f32],
        round: &Round<impl Fn(usize) -> NetworkJob<'a> + Sync>,
    ) {
        let kernels = workers.kernels;
        let Gated { gate, down, .. } = (round.job)(0).weights;
        let spans = &*self.input_spans;
        let identity_rows = &*self.identity_rows;
        let hidden_spans = SharedSlice::new(&mut self.hidden_spans);
        let hidden_floats = Output::new(&mut self.hidden_floats, down.width);
        let row_spans = down.width.div_ceil(SPAN);
        let hidden_rows = round.starts[round.jobs];
        // Only a whole tile can be quantized by the task that computes it.
        let has_few_tiles = hidden_rows * down.width < workers.pool.active_threads() * TILE_ROWS;
        let tiling = workers.tiling(gate, round.jobs * down.width, hidden_rows.div_ceil(round.jobs));
        let tiling = if has_few_tiles { tiling } else { tiling.in_whole_tiles() };
        let size = |index| (down.width, round.hidden_rows(index).len());
        workers.each_tile(round.jobs, tiling, size, |run, [gates, ups]| {
            let NetworkJob { weights, biases, activation, gate_weights, tokens, .. } = (round.job)(run.job);
            let row_indices = &tokens.unwrap_or(identity_rows)[run.tokens.clone()];
            let inputs = Inputs { floats: input, spans, width: gate.width, row_indices };
            let first_row = round.starts[run.job] + run.tokens.start;
            let is_gated = !weights.up.bytes.is_empty();
            let mut up_tiles = is_gated.then(|| run.tiles(weights.up, |index| (round.job)(index).weights.up));
            for (rows, ahead) in run.tiles(weights.gate, |index| (round.job)(index).weights.gate) {
                kernels.multiply(weights.gate.part(&rows), inputs, gates, ahead);
                if let Some((_, ahead)) = up_tiles.as_mut().and_then(Iterator::next) {
                    kernels.multiply(weights.up.part(&rows), inputs, ups, ahead);
                    add_bias(kernels, ups, biases.up, &rows);
                }
                add_bias(kernels, gates, biases.gate, &rows);
                if let Some((routing, expert)) = gate_weights {
                    for (tile, &token) in gates.iter_mut().zip(row_indices) {
                        kernels.unary(Unary::Scale(routing.weight_of(token as usize, expert)), tile);
                    }
                }
                kernels.activate(activation, gates, is_gated.then_some(ups));
                if has_few_tiles || !down.kind.is_quantized() {
                    // SAFETY: this task alone has these columns of these rows.
                    unsafe { hidden_floats.store_tiles(kernels, gates, first_row, rows) };
                    continue;
                }
                let first_span = first_row * row_spans + rows.start / SPAN;
                let spans =
                    hidden_spans.address(&(first_span..first_span + (gates.len() - 1) * row_spans + 1));
                let group = rows.start % SPAN / GROUP;
                // SAFETY: a tile is one group of each row, which this task alone has, as the last has the padding.
                unsafe {
                    kernels.quantize_tiles(gates, spans, row_spans, group);
                    if rows.end == down.width && group + 1 < SPAN_GROUPS {
                        gates.fill([0.0; GROUP]);
                        (group + 1..SPAN_GROUPS)
                            .for_each(|group| kernels.quantize_tiles(gates, spans, row_spans, group));
                    }
                }
            }
        });
        if has_few_tiles && down.kind.is_quantized() {
            for row in 0..hidden_rows {
                kernels.quantize(
                    &self.hidden_floats[nth(row, down.width)],
                    &mut self.hidden_spans[nth(row, row_spans)],
                );
            }
        }
    }

    fn project_down<'a>(
        &self,
        workers: &mut Workers,
        round: &Round<impl Fn(usize) -> NetworkJob<'a> + Sync>,
        output: Output,
    ) {
        let kernels = workers.kernels;
        let down = (round.job)(0).weights.down;
        let floats = &*self.hidden_floats;
        let spans = &*self.hidden_spans;
        let identity_rows = &*self.identity_rows;
        let rows = down.rows();
        let tiling = workers.tiling(down, round.jobs * rows, round.starts[round.jobs].div_ceil(round.jobs));
        let size = |index| (rows, round.hidden_rows(index).len());
        workers.each_tile(round.jobs, tiling, size, |run, [tiles, _]| {
            let NetworkJob { weights, biases, first_output_row, .. } = (round.job)(run.job);
            let row_indices = &identity_rows[round.hidden_rows(run.job)][run.tokens.clone()];
            let inputs = Inputs { floats, spans, width: down.width, row_indices };
            for (rows, ahead) in run.tiles(weights.down, |index| (round.job)(index).weights.down) {
                kernels.multiply(weights.down.part(&rows), inputs, tiles, ahead);
                add_bias(kernels, tiles, biases.down, &rows);
                // SAFETY: this task alone has these columns of these rows.
                unsafe { output.store_tiles(kernels, tiles, first_output_row + run.tokens.start, rows) };
            }
        });
    }
}

/// Adds the part of any bias that belongs to these rows of the matrix.
fn add_bias(kernels: &dyn Kernels, tiles: &mut [Tile], bias: Option<&[f32]>, rows: &Range<usize>) {
    if let Some(bias) = bias {
        kernels.add_bias(tiles, &bias[rows.clone()]);
    }
}
