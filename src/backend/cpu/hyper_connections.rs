//! Hyper-connections: how several residual streams become one input, and take one output back.

use super::Cpu;
use super::pool::nth;
use crate::backend::{Columns, MAX_STREAMS, Norm, Rows, Sinkhorn};
use preheat_cpu::elementwise::sigmoid;

/// Columns of all streams that are mixed at once.
const COLUMNS: usize = 256;

/// Divides each row, or each column, of a square matrix by its sum. The two strides are those within and between
/// the rows or columns.
fn normalize(matrix: &mut [f32], count: usize, [within, between]: [usize; 2], epsilon: f32) {
    for start in (0..count).map(|line| line * between) {
        let sum = matrix[start..].iter().step_by(within).take(count).sum::<f32>() + epsilon;
        matrix[start..].iter_mut().step_by(within).take(count).for_each(|cell| *cell /= sum);
    }
}

/// Replaces scores by their softmax plus `offset`.
fn softmax(scores: &mut [f32], offset: f32) {
    let largest = scores.iter().copied().fold(f32::MIN, f32::max);
    let sum: f32 = scores.iter().map(|score| (score - largest).exp()).sum();
    scores.iter_mut().for_each(|score| *score = (*score - largest).exp() / sum + offset);
}

/// It keeps several sums, so that the compiler can vectorize it.
fn dot(left: &[f32], right: &[f32]) -> f32 {
    const LANES: usize = 16;
    let mut sums = [0.0; LANES];
    for (left, right) in left.chunks(LANES).zip(right.chunks(LANES)) {
        for ((sum, left), right) in sums.iter_mut().zip(left).zip(right) {
            *sum += left * right;
        }
    }
    sums.iter().sum()
}

/// Turns one token's projections into weights, as [`Sinkhorn`] describes.
fn sinkhorn(
    &Sinkhorn { streams, scales, iterations, epsilon, .. }: &Sinkhorn,
    biases: &[f32],
    row: &mut [f32],
) {
    for (index, (cell, bias)) in row.iter_mut().zip(biases).enumerate() {
        let part = (index / streams).min(2);
        let value = *cell * scales[part] + bias;
        *cell = [sigmoid(value) + epsilon, 2.0 * sigmoid(value), value][part];
    }
    let Some(matrix) = row.get_mut(2 * streams..) else { return };
    for line in matrix.chunks_mut(streams) {
        softmax(line, epsilon);
    }
    for round in 0..iterations {
        if round > 0 {
            normalize(matrix, streams, [1, streams], epsilon);
        }
        normalize(matrix, streams, [streams, 1], epsilon);
    }
}

impl Cpu {
    pub(super) fn run_sinkhorn(&mut self, call: &Sinkhorn, rows: Rows) {
        let biases = &self.vectors[call.biases.id];
        let target = self.buffers.borrow().write(rows);
        let floats = 8 * call.iterations * rows.width;
        self.workers.each_row(target, rows.count, floats, |_, row| sinkhorn(call, biases, row));
    }

    pub(super) fn weigh_streams(&mut self, streams: Rows, count: usize, norm: Norm, weights: Rows) {
        let query = &self.vectors[norm.weights.id];
        let scratch = self.buffers.borrow();
        let values = scratch.read(streams);
        self.workers.each_row(scratch.write(weights), weights.count, streams.width, |token, row| {
            let (scores, unused) = row.split_at_mut(count);
            for (score, stream) in
                scores.iter_mut().zip(values[nth(token, streams.width)].chunks(query.len()))
            {
                *score =
                    dot(stream, query) / (dot(stream, stream) / query.len() as f32 + norm.epsilon).sqrt();
            }
            softmax(scores, 0.0);
            unused.fill(0.0);
        });
    }

    pub(super) fn gather_streams(&mut self, streams: Rows, weights: Option<Columns>, output: Rows) {
        let kernels = self.workers.kernels;
        let count = streams.width / output.width;
        let scratch = self.buffers.borrow();
        let values = scratch.read(streams);
        let all_weights = weights.map_or(&[][..], |weights| scratch.read(weights.rows));
        let rows = scratch.write(output);
        self.workers.each_row(rows, output.count, streams.width, |token, row| {
            row.fill(0.0);
            for (index, stream) in values[nth(token, streams.width)].chunks(output.width).enumerate() {
                let weight =
                    weights.map(|weights| all_weights[token * weights.rows.width + weights.start + index]);
                kernels.add_scaled(row, stream, weight.unwrap_or((count as f32).recip()));
            }
        });
    }

    pub(super) fn scatter_streams(&mut self, update: Rows, weights: Columns, streams: Rows) {
        let kernels = self.workers.kernels;
        let width = update.width;
        let count = streams.width / update.width;
        let scratch = self.buffers.borrow();
        let updates = scratch.read(update);
        let all_weights = scratch.read(weights.rows);
        let rows = scratch.write(streams);
        self.workers.each_row(rows, streams.count, count * streams.width, |token, row| {
            let own = &all_weights[token * weights.rows.width + weights.start..][..weights.width];
            let (own_weights, matrix) = own.split_at(count);
            let mut before = [[0.0; COLUMNS]; MAX_STREAMS];
            for first in (0..width).step_by(COLUMNS).filter(|_| !matrix.is_empty()) {
                let columns = first..width.min(first + COLUMNS);
                for (copy, stream) in before.iter_mut().zip(row.chunks_mut(width)) {
                    copy[..columns.len()].copy_from_slice(&stream[columns.clone()]);
                    stream[columns.clone()].fill(0.0);
                }
                for (source, factors) in before.iter().zip(matrix.chunks(count)) {
                    for (stream, &factor) in row.chunks_mut(width).zip(factors) {
                        kernels.add_scaled(&mut stream[columns.clone()], source, factor);
                    }
                }
            }
            for (stream, &share) in row.chunks_mut(width).zip(own_weights) {
                kernels.add_scaled(stream, &updates[nth(token, width)], share);
            }
        });
    }
}
