//! F32, F16 and BF16 weights times f32 activations, for any number of tokens.

use super::super::simd::Simd;
use super::inputs::Inputs;
use super::{Tile, Weights};
use crate::quant::TensorType;

/// Rows that share each load of the inputs.
const ROWS: usize = 4;
/// Tokens that share each load of the weights. With `ROWS`, they fill AVX2's sixteen registers.
const TOKENS: usize = 3;

pub const F32: u32 = TensorType::F32 as u32;
pub const F16: u32 = TensorType::F16 as u32;
pub const BF16: u32 = TensorType::BF16 as u32;
/// BF16 with the inputs rounded to it too, for an instruction set that has such products.
pub const BF16_PAIRS: u32 = u32::MAX;

#[inline(always)]
pub fn multiply<S: Simd, const KIND: u32>(simd: S, weights: Weights, inputs: Inputs, out: &mut [Tile]) {
    let row_bytes = weights.kind.bytes_for(weights.width);
    for (block, bytes) in weights.bytes.chunks(ROWS * row_bytes).enumerate() {
        // Where rows are lacking, the last is repeated.
        let rows =
            std::array::from_fn(|row| &bytes[(row * row_bytes).min(bytes.len() - row_bytes)..][..row_bytes]);
        let mut token = 0;
        while token < out.len() {
            let (kind, at, rest) = (weights.kind, block * ROWS, &mut out[token..]);
            token += match rest.len() >= TOKENS {
                true => multiply_block::<S, KIND, TOKENS>(simd, kind, rows, inputs, token, at, rest),
                false => multiply_block::<S, KIND, 1>(simd, kind, rows, inputs, token, at, rest),
            };
        }
    }
}

/// Multiplies `COUNT` tokens, and returns that count.
#[inline(always)]
fn multiply_block<S: Simd, const KIND: u32, const COUNT: usize>(
    simd: S,
    kind: TensorType,
    rows: [&[u8]; ROWS],
    inputs: Inputs,
    first_token: usize,
    first_row: usize,
    out: &mut [Tile],
) -> usize {
    let tokens: [&[f32]; COUNT] = std::array::from_fn(|token| inputs.floats_of(first_token + token));
    let (value_bytes, step) =
        (if KIND == F32 { 4 } else { 2 }, if KIND == BF16_PAIRS { 2 * S::LANES } else { S::LANES });
    let whole = inputs.width / step * step;
    assert!(KIND != BF16_PAIRS || simd.has_bf16_pairs());
    let mut sums = [[simd.splat(0.0); ROWS]; COUNT];
    for column in (0..whole).step_by(step) {
        let mut values = [simd.splat(0.0); COUNT];
        for (values, token) in values.iter_mut().zip(tokens) {
            let at = token.as_ptr().wrapping_add(column);
            // SAFETY: a step from `column` ends within `whole`.
            *values = unsafe {
                if KIND == BF16_PAIRS { simd.as_floats(simd.load_as_bf16(at)) } else { simd.load(at) }
            };
        }
        for (row, bytes) in rows.iter().enumerate() {
            let at = bytes.as_ptr().wrapping_add(column * value_bytes);
            if COUNT == 1 {
                simd.prefetch(at.wrapping_add(ROWS * bytes.len()));
            }
            // SAFETY: rows are as wide as the inputs.
            let weights = unsafe {
                match KIND {
                    F32 | BF16_PAIRS => simd.load(at.cast()),
                    F16 => simd.load_f16(at.cast()),
                    _ => simd.load_bf16(at.cast()),
                }
            };
            for token in 0..COUNT {
                let sum = &mut sums[token][row];
                *sum = match KIND {
                    // SAFETY: the instruction set was asked above.
                    BF16_PAIRS => unsafe {
                        simd.add_bf16_pairs(*sum, simd.bits(weights), simd.bits(values[token]))
                    },
                    _ => simd.mul_add(weights, values[token], *sum),
                };
            }
        }
    }
    for token in 0..COUNT {
        for row in 0..ROWS {
            out[token][first_row + row] = simd.sum(sums[token][row]);
        }
    }
    if whole < inputs.width {
        for (row, bytes) in rows.iter().enumerate() {
            for (out, token) in out.iter_mut().zip(tokens) {
                out[first_row + row] += short_dot(kind, &bytes[whole * value_bytes..], &token[whole..]);
            }
        }
    }
    COUNT
}

#[cold]
fn short_dot(kind: TensorType, bytes: &[u8], values: &[f32]) -> f32 {
    let weights = &mut [0.0; 2 * super::super::simd::MAX_LANES][..values.len()];
    kind.dequantize(bytes, weights);
    weights.iter().zip(values).map(|(weight, value)| weight * value).sum()
}
