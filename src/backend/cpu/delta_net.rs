//! The gated delta net over all threads.
//!
//! A sequence's state is the inputs that the convolution will see again, and then a matrix for each value head.

use super::buffers::Output;
use super::pool::{SharedSlice, nth};
use super::workers::Workers;
use crate::backend::{DeltaNet, DeltaShape};
use preheat_cpu::delta::{self, CHUNK, Chunk};
use preheat_cpu::elementwise::sigmoid;
use preheat_cpu::strips::STRIP;

/// Above this, softplus is the identity to the last bit.
const SOFTPLUS_LIMIT: f32 = 20.0;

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

/// Fills `convolved`, and leaves the last inputs in `history` for the next batch.
pub fn convolve(
    workers: &mut Workers,
    call: &DeltaNet,
    weights: &[f32],
    history: &mut [f32],
    inputs: &[f32],
    convolved: Output,
) {
    let DeltaShape { key_heads, value_heads, key_width, value_width, taps } = call.shape;
    let kernels = workers.kernels;
    let channels = call.shape.channels();
    let heads = 2 * key_heads + value_heads;
    let earlier = &*history;
    workers.each_index(call.inputs.count * heads, taps * key_width, |index| {
        let token = index / heads;
        let head = index % heads;
        let (start, width, length) = match head.checked_sub(2 * key_heads) {
            Some(head) => (2 * key_heads * key_width + head * value_width, value_width, None),
            None if head < key_heads => {
                (head * key_width, key_width, Some((key_width as f32).sqrt().recip()))
            }
            None => (head * key_width, key_width, Some(1.0)),
        };
        let mut pairs = [(&[][..], &[][..]); DeltaShape::MAX_TAPS];
        for (tap, pair) in pairs[..taps].iter_mut().enumerate() {
            let row = match (token + tap).checked_sub(taps - 1) {
                Some(token) => &inputs[token * channels..],
                None => &earlier[(token + tap) * channels..],
            };
            *pair = (&row[start..][..width], &weights[tap * channels + start..][..width]);
        }
        // SAFETY: each head of each token is in one task.
        let cells = unsafe { convolved.cells(token, start..start + width) };
        kernels.convolve(cells, &pairs[..taps], length.map(|length| (length, call.epsilon)));
    });
    let kept = history.len().saturating_sub(inputs.len());
    let new = inputs.len().min(history.len());
    history.copy_within(new.., 0);
    history[kept..].copy_from_slice(&inputs[inputs.len() - new..]);
}

/// Advances each value head's state matrix through the tokens, and writes their outputs.
pub fn recur(
    workers: &mut Workers,
    shape: DeltaShape,
    matrices: &mut [f32],
    decay_weights: Option<[&[f32]; 2]>,
    [convolved, alphas, betas]: [&[f32]; 3],
    output: Output,
) {
    let DeltaShape { key_heads, value_heads, key_width, value_width, .. } = shape;
    let kernels = workers.kernels;
    let matrices = SharedSlice::new(matrices);
    let stride = shape.channels();
    let tokens = convolved.len() / stride;
    let padded_width = value_width.next_multiple_of(STRIP);
    workers.each_task(value_heads, |head, workspace| {
        // SAFETY: each head goes to one task.
        let matrix = unsafe { matrices.get_mut(nth(head, matrix_floats(shape))) };
        let (outputs, workspace) = workspace.split_at_mut(CHUNK * padded_width);
        for first in (0..tokens).step_by(CHUNK) {
            let gates = &mut [(0.0, 0.0); CHUNK][..CHUNK.min(tokens - first)];
            for (gate, at) in gates.iter_mut().zip((first * value_heads + head..).step_by(value_heads)) {
                let decay = decay_weights.map_or(1.0, |[rates, biases]| {
                    let step = alphas[at] + biases[head];
                    (rates[head] * if step > SOFTPLUS_LIMIT { step } else { step.exp().ln_1p() }).exp()
                });
                *gate = (decay, sigmoid(betas[at]));
            }
            let rows = &convolved[first * stride..];
            let key_head = head % key_heads;
            let chunk = Chunk {
                key_width,
                value_width,
                queries: &rows[key_head * key_width..],
                keys: &rows[(key_heads + key_head) * key_width..],
                values: &rows[2 * key_heads * key_width + head * value_width..],
                stride,
                gates,
                row_decays: decay_weights
                    .is_none()
                    .then(|| (&alphas[(first * value_heads + head) * key_width..], value_heads * key_width)),
            };
            kernels.advance_delta(&chunk, matrix, outputs, workspace);
            for (token, row) in (first..).zip(outputs.chunks(padded_width).take(gates.len())) {
                // SAFETY: each head goes to one task.
                unsafe { output.cells(token, nth(head, value_width)) }.copy_from_slice(&row[..value_width]);
            }
        }
    });
}
