//! The gated delta net and Mamba-2 over all threads.
//!
//! A sequence's state is the inputs that the convolution will see again, and then a matrix for each value head.

use std::ops::Range;

use super::Cpu;
use super::buffers::Output;
use super::pool::{SharedSlice, nth};
use super::workers::Workers;
use crate::backend::sequence::DeltaNetCall;
use crate::backend::{DeltaNet, DeltaShape};
use preheat_cpu::delta::{self, CHUNK, Chunk};
use preheat_cpu::elementwise::sigmoid;
use preheat_cpu::strips::STRIP;

/// Above this, softplus is the identity to the last bit.
const SOFTPLUS_LIMIT: f32 = 20.0;
/// A convolution without norms takes so many channels at a time.
const PIECE: usize = 512;
/// The inputs of the tap whose weights are the convolution's biases.
static ONES: [f32; PIECE] = [1.0; PIECE];

pub fn history_floats(shape: DeltaShape) -> usize {
    (shape.taps - 1) * shape.channels()
}

fn matrix_floats(shape: DeltaShape) -> usize {
    shape.key_width * shape.value_width.next_multiple_of(STRIP)
}

pub fn state_floats(shape: DeltaShape) -> usize {
    history_floats(shape) + shape.value_heads * matrix_floats(shape)
}

pub fn workspace_floats(shape: DeltaShape) -> usize {
    CHUNK * shape.value_width.next_multiple_of(STRIP) + delta::workspace_floats(shape.key_width)
}

impl Cpu {
    pub(super) fn run_delta_net(&mut self, &DeltaNetCall { ref op, sequence, is_start }: &DeltaNetCall) {
        let (cache, _) = &mut self.caches[op.state.id];
        let state: &mut [f32] = bytemuck::cast_slice_mut(&mut cache[nth(sequence, op.state.unit_bytes)]);
        if is_start {
            state.fill(0.0);
        }
        let (history, matrices) = state.split_at_mut(history_floats(op.shape));
        let weights = Weights {
            taps: &self.vectors[op.conv_weights.id],
            decays: op.decay_weights.map(|pair| pair.map(|vector| &*self.vectors[vector.id])),
            mamba: op.mamba_weights.map(|pair| pair.map(|vector| &*self.vectors[vector.id])),
        };
        let scratch = self.buffers.borrow();
        convolve(
            &mut self.workers,
            op,
            weights,
            history,
            scratch.read(op.inputs),
            scratch.write(op.convolved),
        );

        let scratch = self.buffers.borrow();
        let inputs = [op.convolved, op.alphas, op.betas].map(|rows| scratch.read(rows));
        recur(&mut self.workers, op, weights, matrices, inputs, scratch.write(op.output));
    }
}

/// The values of a [`DeltaNet`]'s vectors.
#[derive(Clone, Copy)]
struct Weights<'a> {
    taps: &'a [f32],
    decays: Option<[&'a [f32]; 2]>,
    mamba: Option<[&'a [f32]; 2]>,
}

/// The channels of one of a delta net's heads, of which the queries' come first, and the L2 norm that they are given.
fn head_channels(shape: DeltaShape, head: usize) -> (Range<usize>, Option<f32>) {
    let DeltaShape { key_heads, key_width, value_width, .. } = shape;
    match head.checked_sub(2 * key_heads) {
        Some(head) => {
            let start = 2 * key_heads * key_width + head * value_width;
            (start..start + value_width, None)
        }
        None if head < key_heads => (nth(head, key_width), Some((key_width as f32).sqrt().recip())),
        None => (nth(head, key_width), Some(1.0)),
    }
}

/// Fills `convolved`, and leaves the last inputs in `history` for the next batch.
fn convolve(
    workers: &mut Workers,
    op: &DeltaNet,
    weights: Weights,
    history: &mut [f32],
    inputs: &[f32],
    convolved: Output,
) {
    let DeltaShape { key_heads, value_heads, taps, .. } = op.shape;
    let kernels = workers.kernels;
    let channels = op.shape.channels();
    let biases = weights.mamba.map(|[biases, _]| biases);
    let pieces = if biases.is_some() { channels.div_ceil(PIECE) } else { 2 * key_heads + value_heads };
    let earlier = &*history;
    workers.each_index(op.inputs.count * pieces, taps * channels / pieces, |index| {
        let token = index / pieces;
        let piece = index % pieces;
        let (own, length) = match biases {
            Some(_) => (piece * PIECE..channels.min((piece + 1) * PIECE), None),
            None => head_channels(op.shape, piece),
        };
        let mut pairs = [(&[][..], &[][..]); DeltaShape::MAX_TAPS + 1];
        for (tap, pair) in pairs[..taps].iter_mut().enumerate() {
            let row = match (token + tap).checked_sub(taps - 1) {
                Some(token) => &inputs[token * channels..],
                None => &earlier[(token + tap) * channels..],
            };
            *pair = (&row[own.clone()], &weights.taps[tap * channels..][own.clone()]);
        }
        if let Some(biases) = biases {
            pairs[taps] = (&ONES[..own.len()], &biases[own.clone()]);
        }
        let pairs = &pairs[..taps + usize::from(biases.is_some())];
        // SAFETY: each piece of each token is in one task.
        let cells = unsafe { convolved.cells(token, own) };
        kernels.convolve(cells, pairs, length.map(|length| (length, op.epsilon)));
    });
    let kept = history.len().saturating_sub(inputs.len());
    let new = inputs.len().min(history.len());
    history.copy_within(new.., 0);
    history[kept..].copy_from_slice(&inputs[inputs.len() - new..]);
}

fn softplus(value: f32) -> f32 {
    if value > SOFTPLUS_LIMIT { value } else { value.exp().ln_1p() }
}

/// Advances each value head's state matrix through the tokens, and writes their outputs.
fn recur(
    workers: &mut Workers,
    op: &DeltaNet,
    weights: Weights,
    matrices: &mut [f32],
    [convolved, alphas, betas]: [&[f32]; 3],
    output: Output,
) {
    let DeltaShape { key_heads, value_heads, key_width, value_width, .. } = op.shape;
    let kernels = workers.kernels;
    let matrices = SharedSlice::new(matrices);
    let stride = op.shape.channels();
    let [first_query, first_key, first_value] = op.channel_starts();
    let tokens = convolved.len() / stride;
    let padded_width = value_width.next_multiple_of(STRIP);
    workers.each_task(value_heads, |head, workspace| {
        // SAFETY: each head goes to one task.
        let matrix = unsafe { matrices.get_mut(nth(head, matrix_floats(op.shape))) };
        let (outputs, workspace) = workspace.split_at_mut(CHUNK * padded_width);
        let key_head = head / op.group_size() % key_heads;
        let skip = weights.mamba.map(|[_, skips]| skips[head]);
        for first in (0..tokens).step_by(CHUNK) {
            let gates = &mut [(0.0, 0.0); CHUNK][..CHUNK.min(tokens - first)];
            for (gate, at) in gates.iter_mut().zip((first * value_heads + head..).step_by(value_heads)) {
                let (decay, step) = weights.decays.map_or((1.0, 0.0), |[rates, biases]| {
                    let step = softplus(alphas[at] + biases[head]);
                    ((rates[head] * step).exp(), step)
                });
                *gate = (decay, if skip.is_some() { step } else { sigmoid(betas[at]) });
            }
            let rows = &convolved[first * stride..];
            let chunk = Chunk {
                key_width,
                value_width,
                queries: &rows[first_query + key_head * key_width..],
                keys: &rows[first_key + key_head * key_width..],
                values: &rows[first_value + head * value_width..],
                stride,
                gates,
                row_decays: weights
                    .decays
                    .is_none()
                    .then(|| (&alphas[(first * value_heads + head) * key_width..], value_heads * key_width)),
                skip,
            };
            kernels.advance_delta(&chunk, matrix, outputs, workspace);
            for (token, row) in (first..).zip(outputs.chunks(padded_width).take(gates.len())) {
                // SAFETY: each head goes to one task.
                unsafe { output.cells(token, nth(head, value_width)) }.copy_from_slice(&row[..value_width]);
            }
        }
    });
}
