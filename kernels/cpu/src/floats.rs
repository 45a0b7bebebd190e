//! F32, F16 and BF16 weights times f32 activations, for any number of tokens.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::inputs::Inputs;
use super::{Tile, Weights};
use crate::simd::Simd;
use preheat_quant::TensorType;

/// Rows that share each load of the inputs.
const ROWS: usize = 4;
/// Tokens that share each load of the weights. With `ROWS`, they fill AVX2's sixteen registers.
const TOKENS: usize = 3;
/// From so many tokens on, weights of 16 bits are widened once, so many columns at a time as stay in the L1 cache. Their
/// rows then lie a cache line more than that apart, so that they do not share its sets.
const WIDENING_TOKENS: usize = 12;
const WIDENED_COLUMNS: usize = 1024;
const SHORT_ROW_BYTES: usize = 2048;

pub const F32: u32 = TensorType::F32 as u32;
pub const F16: u32 = TensorType::F16 as u32;
pub const BF16: u32 = TensorType::BF16 as u32;
/// BF16 with the inputs rounded to it too, for an instruction set that has such products.
pub const BF16_PAIRS: u32 = u32::MAX;

#[inline(always)]
pub fn multiply<S: Simd, const KIND: u32>(simd: S, weights: Weights, inputs: Inputs, out: &mut [Tile]) {
    let (Weights { kind, width, .. }, row_bytes) = (weights, weights.kind.bytes_for(weights.width));
    let widens = matches!(KIND, F16 | BF16) && out.len() >= WIDENING_TOKENS && width.is_multiple_of(S::LANES);
    for (first_row, bytes) in (0..).step_by(ROWS).zip(weights.bytes.chunks(ROWS * row_bytes)) {
        // Where rows are lacking, the last is repeated.
        let rows: [_; ROWS] =
            std::array::from_fn(|row| &bytes[(row * row_bytes).min(bytes.len() - row_bytes)..][..row_bytes]);
        if !widens {
            multiply_rows::<S, KIND>(simd, &Rows { kind, rows, first_row, columns: 0..width }, inputs, out);
            continue;
        }
        let mut wide = [const { MaybeUninit::<[f32; WIDENED_COLUMNS + 16]>::uninit() }; ROWS];
        for start in (0..width).step_by(WIDENED_COLUMNS) {
            let (columns, mut widened) = (start..width.min(start + WIDENED_COLUMNS), rows);
            for (row, room) in widened.iter_mut().zip(&mut wide) {
                let (from, to) = (row[2 * start..2 * columns.end].as_ptr(), room.as_mut_ptr().cast::<f32>());
                // SAFETY: the columns are whole vectors, for which there is room, and all are written before use.
                unsafe {
                    for column in (0..columns.len()).step_by(S::LANES) {
                        simd.store(to.add(column), load::<S, KIND>(simd, from.add(2 * column)));
                    }
                    *row = std::slice::from_raw_parts(to.cast(), columns.len() * size_of::<f32>());
                }
            }
            multiply_rows::<S, F32>(
                simd,
                &Rows { kind: TensorType::F32, rows: widened, first_row, columns },
                inputs,
                out,
            );
        }
    }
}

/// These columns of some rows of a tile. Unless they are the first, their products are added to what is there.
struct Rows<'a> {
    kind: TensorType,
    rows: [&'a [u8]; ROWS],
    first_row: usize,
    columns: Range<usize>,
}

/// # Safety
/// There must be a vector of weights.
#[inline(always)]
unsafe fn load<S: Simd, const KIND: u32>(simd: S, from: *const u8) -> S::Floats {
    // SAFETY: the caller vouches for them.
    unsafe {
        match KIND {
            F32 | BF16_PAIRS => simd.load(from.cast()),
            F16 => simd.load_f16(from.cast()),
            _ => simd.load_bf16(from.cast()),
        }
    }
}

#[inline(always)]
fn multiply_rows<S: Simd, const KIND: u32>(simd: S, rows: &Rows, inputs: Inputs, out: &mut [Tile]) {
    let mut token = 0;
    while token < out.len() {
        token += match out.len() - token >= TOKENS {
            true => multiply_block::<S, KIND, TOKENS>(simd, rows, inputs, token, &mut out[token..]),
            false => multiply_block::<S, KIND, 1>(simd, rows, inputs, token, &mut out[token..]),
        };
    }
}

/// Multiplies `COUNT` tokens, and returns that count.
#[inline(always)]
fn multiply_block<S: Simd, const KIND: u32, const COUNT: usize>(
    simd: S,
    &Rows { kind, rows, first_row, ref columns }: &Rows,
    inputs: Inputs,
    first_token: usize,
    out: &mut [Tile],
) -> usize {
    let tokens: [&[f32]; COUNT] =
        std::array::from_fn(|token| &inputs.floats_of(first_token + token)[columns.clone()]);
    let (value_bytes, step) =
        (if KIND == F32 { 4 } else { 2 }, if KIND == BF16_PAIRS { 2 * S::LANES } else { S::LANES });
    let whole = columns.len() / step * step;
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
                // Short rows are fetched as the one stream that they are.
                let in_order = rows[0].as_ptr().wrapping_add((ROWS * column + row * step) * value_bytes);
                if bytes.len() > SHORT_ROW_BYTES {
                    simd.prefetch(at.wrapping_add(ROWS * bytes.len()));
                } else if (row * step * value_bytes).is_multiple_of(64) {
                    simd.prefetch(in_order.wrapping_add(ROWS * bytes.len()));
                }
            }
            // SAFETY: rows are as wide as the inputs.
            let weights = unsafe { load::<S, KIND>(simd, at) };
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
            let earlier = if columns.start == 0 { 0.0 } else { out[token][first_row + row] };
            out[token][first_row + row] = earlier + simd.sum(sums[token][row]);
        }
    }
    if whole < columns.len() {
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
    let weights = &mut [0.0; 2 * crate::simd::MAX_LANES][..values.len()];
    kind.dequantize(bytes, weights);
    weights.iter().zip(values).map(|(weight, value)| weight * value).sum()
}
