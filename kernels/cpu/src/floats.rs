//! F32, F16 and BF16 weights times f32 activations, for any number of tokens.

use std::mem::MaybeUninit;
use std::ops::Range;

use preheat_quant::TensorType;

use crate::inputs::Inputs;
use crate::simd::{Simd, compiled};
use crate::{TILED_TOKENS, Tile, Weights};

/// The number of rows that share each load of the inputs.
const ROWS: usize = 4;
/// The number of tokens that share each load of the weights. With `ROWS`, their sums fill AVX2's sixteen registers.
const TOKENS: usize = 3;
/// From this many tokens on, 16-bit weights are widened to floats once, and not again for each block of tokens.
const WIDENING_TOKENS: usize = 12;
/// The number of columns that are widened at a time, so that they stay in the L1 cache.
const WIDENED_COLUMNS: usize = 1024;
/// Rows up to this size are prefetched as one sequential stream, and longer ones each as its own.
const SHORT_ROW_BYTES: usize = 2048;

// The values of the `KIND` parameter, which says how the weights are loaded and multiplied.
const F32: u32 = TensorType::F32 as u32;
const F16: u32 = TensorType::F16 as u32;
const BF16: u32 = TensorType::BF16 as u32;
/// BF16 weights with the inputs rounded to BF16 too, for an instruction set that has a BF16 dot product.
const BF16_DOT: u32 = u32::MAX;

/// Multiplies at most a tile of F32, F16 or BF16 rows with each of the inputs.
pub fn multiply<S: Simd>(simd: S, weights: Weights, inputs: Inputs, out: &mut [Tile]) {
    if weights.kind == TensorType::F32 {
        compiled!(simd, multiply_as::<S, F32>(simd, weights, inputs, out));
    } else if weights.kind == TensorType::F16 {
        compiled!(simd, multiply_as::<S, F16>(simd, weights, inputs, out));
    } else if S::MAY_HAVE_BF16_DOT && out.len() >= TILED_TOKENS && simd.has_bf16_dot() {
        compiled!(simd, multiply_as::<S, BF16_DOT>(simd, weights, inputs, out));
    } else {
        compiled!(simd, multiply_as::<S, BF16>(simd, weights, inputs, out));
    }
}

#[inline(always)]
fn multiply_as<S: Simd, const KIND: u32>(simd: S, weights: Weights, inputs: Inputs, out: &mut [Tile]) {
    let Weights { kind, width, .. } = weights;
    let row_bytes = kind.bytes_for(width);
    let widens = matches!(KIND, F16 | BF16) && out.len() >= WIDENING_TOKENS && width.is_multiple_of(S::LANES);
    for (first_row, bytes) in (0..).step_by(ROWS).zip(weights.bytes.chunks(ROWS * row_bytes)) {
        // If fewer than `ROWS` rows are left, the last is repeated.
        let rows: [_; ROWS] =
            std::array::from_fn(|row| &bytes[(row * row_bytes).min(bytes.len() - row_bytes)..][..row_bytes]);
        if !widens {
            multiply_rows::<S, KIND>(simd, &Rows { kind, rows, first_row, columns: 0..width }, inputs, out);
            continue;
        }
        // The rows are a cache line longer than needed, so that they do not map to the same sets of the cache.
        let mut wide = [const { MaybeUninit::<[f32; WIDENED_COLUMNS + 16]>::uninit() }; ROWS];
        for start in (0..width).step_by(WIDENED_COLUMNS) {
            let columns = start..width.min(start + WIDENED_COLUMNS);
            let mut widened = rows;
            for (row, room) in widened.iter_mut().zip(&mut wide) {
                let from = row[2 * start..2 * columns.end].as_ptr();
                let to = room.as_mut_ptr().cast::<f32>();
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

/// A range of columns of some rows of a tile. Unless the range starts the rows, its products are added to the output.
struct Rows<'a> {
    kind: TensorType,
    rows: [&'a [u8]; ROWS],
    first_row: usize,
    columns: Range<usize>,
}

/// Loads a vector of weights. For `BF16_DOT` it holds their bits, two weights in each lane.
///
/// # Safety
/// `from` must point at that many weights.
#[inline(always)]
unsafe fn load<S: Simd, const KIND: u32>(simd: S, from: *const u8) -> S::Floats {
    // SAFETY: the caller vouches for the pointer.
    unsafe {
        match KIND {
            F32 | BF16_DOT => simd.load(from.cast()),
            F16 => simd.load_f16(from.cast()),
            _ => simd.load_bf16(from.cast()),
        }
    }
}

#[inline(always)]
fn multiply_rows<S: Simd, const KIND: u32>(simd: S, rows: &Rows, inputs: Inputs, out: &mut [Tile]) {
    let mut token = 0;
    while token < out.len() {
        token += if out.len() - token >= TOKENS {
            multiply_block::<S, KIND, TOKENS>(simd, rows, inputs, token, &mut out[token..])
        } else {
            multiply_block::<S, KIND, 1>(simd, rows, inputs, token, &mut out[token..])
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
    let value_bytes = if KIND == F32 { 4 } else { 2 };
    let step = if KIND == BF16_DOT { 2 * S::LANES } else { S::LANES };
    let whole = columns.len() / step * step;
    assert!(KIND != BF16_DOT || simd.has_bf16_dot());
    let mut sums = [[simd.splat(0.0); ROWS]; COUNT];
    for column in (0..whole).step_by(step) {
        let mut values = [simd.splat(0.0); COUNT];
        for (values, token) in values.iter_mut().zip(tokens) {
            let at = token.as_ptr().wrapping_add(column);
            // SAFETY: a step from `column` ends within `whole`.
            *values = unsafe {
                if KIND == BF16_DOT { simd.as_floats(simd.load_as_bf16(at)) } else { simd.load(at) }
            };
        }
        for (row, bytes) in rows.iter().enumerate() {
            let at = bytes.as_ptr().wrapping_add(column * value_bytes);
            if COUNT == 1 {
                // One token is bound by memory, so the next `ROWS` rows are prefetched meanwhile.
                let sequential = rows[0].as_ptr().wrapping_add((ROWS * column + row * step) * value_bytes);
                if bytes.len() > SHORT_ROW_BYTES {
                    simd.prefetch(at.wrapping_add(ROWS * bytes.len()));
                } else if (row * step * value_bytes).is_multiple_of(64) {
                    simd.prefetch(sequential.wrapping_add(ROWS * bytes.len()));
                }
            }
            // SAFETY: rows are as wide as the inputs.
            let weights = unsafe { load::<S, KIND>(simd, at) };
            for token in 0..COUNT {
                let sum = &mut sums[token][row];
                *sum = match KIND {
                    // SAFETY: the assertion above has checked that the CPU has the instruction.
                    BF16_DOT => unsafe {
                        simd.add_bf16_dot(*sum, simd.to_bits(weights), simd.to_bits(values[token]))
                    },
                    _ => simd.mul_add(weights, values[token], *sum),
                };
            }
        }
    }
    for token in 0..COUNT {
        for row in 0..ROWS {
            let earlier = if columns.start == 0 { 0.0 } else { out[token][first_row + row] };
            out[token][first_row + row] = earlier + simd.reduce_sum(sums[token][row]);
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

/// The dot product of the columns that are left after the last whole vector.
#[cold]
fn short_dot(kind: TensorType, bytes: &[u8], values: &[f32]) -> f32 {
    let weights = &mut [0.0; 2 * crate::simd::MAX_LANES][..values.len()];
    kind.dequantize(bytes, weights);
    weights.iter().zip(values).map(|(weight, value)| weight * value).sum()
}
