//! F32, F16 and BF16 weights times f32 activations, for any number of tokens.

use std::mem::MaybeUninit;
use std::ops::Range;

use preheat_quant::TensorType;

use crate::inputs::Inputs;
use crate::panels::{Line, VECTORS, accumulate, in_row_blocks, transposed};
use crate::prefetch::{Ahead, CACHE_LINE_BYTES, Prefetch, max_window_bytes};
use crate::simd::{Simd, compiled};
use crate::{TILE_ROWS, Tile, Weights};

/// The number of rows that share each load of the inputs.
const ROWS: usize = 4;
/// The number of tokens that share each load of the weights. With `ROWS`, their sums fill AVX2's sixteen registers.
const TOKENS: usize = 3;
/// With fewer tokens, memory is the limit, and rounding the inputs to BF16 would gain nothing.
const BF16_DOT_TOKENS: usize = 4;
/// From this many tokens on, the weights are widened and transposed into [panels](crate::panels) first.
const PANEL_TOKENS: usize = 16;
/// The number of columns in a panel, which then stays in the L1 cache.
const PANEL_COLUMNS: usize = 192;

// The values of the `KIND` parameter, which says how the weights are loaded and multiplied.
const F32: u32 = TensorType::F32 as u32;
const F16: u32 = TensorType::F16 as u32;
const BF16: u32 = TensorType::BF16 as u32;
/// BF16 weights with the inputs rounded to BF16 too, for an instruction set that has a BF16 dot product.
const BF16_DOT: u32 = u32::MAX;

/// Multiplies at most a tile of F32, F16 or BF16 rows with each of the inputs.
pub fn multiply<S: Simd>(simd: S, weights: Weights, inputs: Inputs, out: &mut [Tile], ahead: Ahead) {
    if weights.kind == TensorType::F32 {
        compiled!(simd, multiply_as::<S, F32>(simd, weights, inputs, out, ahead));
    } else if weights.kind == TensorType::F16 {
        compiled!(simd, multiply_as::<S, F16>(simd, weights, inputs, out, ahead));
    } else if S::MAY_HAVE_BF16_DOT && out.len() >= BF16_DOT_TOKENS && simd.has_bf16_dot() {
        compiled!(simd, multiply_as::<S, BF16_DOT>(simd, weights, inputs, out, ahead));
    } else {
        compiled!(simd, multiply_as::<S, BF16>(simd, weights, inputs, out, ahead));
    }
}

#[inline(always)]
fn multiply_as<S: Simd, const KIND: u32>(
    simd: S,
    weights: Weights,
    inputs: Inputs,
    out: &mut [Tile],
    ahead: Ahead,
) {
    let Weights { kind, width, .. } = weights;
    let row_bytes = kind.bytes_for(width);
    if KIND != BF16_DOT && out.len() >= PANEL_TOKENS && width.is_multiple_of(S::LANES) {
        return multiply_panels::<S, KIND>(simd, weights, inputs, out);
    }
    let window_bytes =
        (max_window_bytes() / (ROWS * row_bytes)).clamp(1, TILE_ROWS / ROWS) * ROWS * row_bytes;
    let calls = if out.len() >= TOKENS { out.len() / TOKENS + out.len() % TOKENS } else { out.len() };
    let mut first_row = 0;
    for (start, window) in (0..).step_by(window_bytes).zip(weights.bytes.chunks(window_bytes)) {
        let steps = calls * window.len().div_ceil(ROWS * vector_bytes::<S, KIND>());
        let mut prefetch = Prefetch::new(ahead.during(&weights.bytes[start..], window_bytes), steps);
        for bytes in window.chunks(ROWS * row_bytes) {
            // If fewer than `ROWS` rows are left, the last is repeated.
            let rows: [_; ROWS] = std::array::from_fn(|row| {
                &bytes[(row * row_bytes).min(bytes.len() - row_bytes)..][..row_bytes]
            });
            multiply_rows::<S, KIND>(simd, &Rows { kind, rows, first_row }, inputs, out, &mut prefetch);
            first_row += ROWS;
        }
    }
}

/// The rows must be whole vectors wide.
#[inline(always)]
fn multiply_panels<S: Simd, const KIND: u32>(simd: S, weights: Weights, inputs: Inputs, out: &mut [Tile]) {
    let value_bytes = if KIND == F32 { 4 } else { 2 };
    let row_bytes = weights.width * value_bytes;
    let panel_rows = VECTORS * S::LANES;
    let mut storage = [const { MaybeUninit::<Line<S>>::uninit() }; PANEL_COLUMNS];
    for (index, rows) in weights.bytes.chunks(panel_rows * row_bytes).enumerate() {
        for first_column in (0..weights.width).step_by(PANEL_COLUMNS) {
            let panel = &mut storage[..PANEL_COLUMNS.min(weights.width - first_column)];
            for (square_index, lines) in panel.chunks_exact_mut(S::LANES).enumerate() {
                let start = (first_column + square_index * S::LANES) * value_bytes;
                for vector in 0..VECTORS {
                    let square = transposed(
                        simd,
                        #[inline(always)]
                        |lane| {
                            // If the rows are fewer than a panel has, the last is repeated.
                            let row = ((vector * S::LANES + lane) * row_bytes).min(rows.len() - row_bytes);
                            // SAFETY: the vector lies within that row.
                            unsafe { load::<S, KIND>(simd, rows.as_ptr().add(row + start)) }
                        },
                    );
                    for lane in 0..S::LANES {
                        let line = lines[lane].as_mut_ptr().cast::<S::Floats>();
                        // SAFETY: a line has `VECTORS` vectors.
                        unsafe { line.add(vector).write(simd.as_floats(square[lane])) };
                    }
                }
            }
            // SAFETY: every vector of these lines has just been written.
            let panel = unsafe { panel.assume_init_ref() };
            // The next rows are prefetched in as many parts as these rows have panels.
            let part_bytes = panel_rows * value_bytes;
            let ahead = rows.as_ptr_range().end.wrapping_add(first_column * part_bytes);
            let ahead = ahead..ahead.wrapping_add(panel.len() * part_bytes);
            multiply_panel(simd, panel, [index * panel_rows, first_column], inputs, out, ahead);
        }
    }
}

/// Adds a panel's products with all tokens to `out`. The first panel of its rows overwrites `out` instead.
///
/// The memory `ahead` is prefetched meanwhile. This is compiled once for all types of weights.
fn multiply_panel<S: Simd>(
    simd: S,
    panel: &[Line<S>],
    [first_row, first_column]: [usize; 2],
    inputs: Inputs,
    out: &mut [Tile],
    ahead: Range<*const u8>,
) {
    let lines_per_token = (ahead.end.addr() - ahead.start.addr()).div_ceil(CACHE_LINE_BYTES * out.len());
    compiled!(simd, {
        in_row_blocks!(S, out.len(), |first, COUNT| {
            for line in first * lines_per_token..(first + COUNT) * lines_per_token {
                simd.prefetch_for_later(ahead.start.wrapping_add(line * CACHE_LINE_BYTES));
            }
            let mut left = [std::ptr::null(); COUNT];
            let mut sums = [[simd.splat(0.0); VECTORS]; COUNT];
            for index in 0..COUNT {
                let token = (first + index).min(out.len() - 1);
                left[index] = inputs.floats_of(token)[first_column..][..panel.len()].as_ptr();
                if first_column > 0 {
                    for vector in 0..VECTORS {
                        let cells = &out[token][first_row + vector * S::LANES..][..S::LANES];
                        // SAFETY: the cells are one vector.
                        sums[index][vector] = unsafe { simd.load(cells.as_ptr()) };
                    }
                }
            }
            // SAFETY: each of `left` points at as many floats as the panel has lines.
            unsafe { accumulate(simd, left, 1, panel, &mut sums) };
            for index in 0..COUNT {
                let token = (first + index).min(out.len() - 1);
                for vector in 0..VECTORS {
                    let cells = &mut out[token][first_row + vector * S::LANES..][..S::LANES];
                    // SAFETY: the cells are one vector.
                    unsafe { simd.store(cells.as_mut_ptr(), sums[index][vector]) };
                }
            }
        });
    });
}

/// Some rows of a tile.
struct Rows<'a> {
    kind: TensorType,
    rows: [&'a [u8]; ROWS],
    first_row: usize,
}

/// The size of the weights in one vector.
const fn vector_bytes<S: Simd, const KIND: u32>() -> usize {
    if KIND == F32 || KIND == BF16_DOT { 4 * S::LANES } else { 2 * S::LANES }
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
fn multiply_rows<S: Simd, const KIND: u32>(
    simd: S,
    rows: &Rows,
    inputs: Inputs,
    out: &mut [Tile],
    prefetch: &mut Prefetch,
) {
    let mut token = 0;
    while token < out.len() {
        token += if out.len() - token >= TOKENS {
            multiply_block::<S, KIND, TOKENS>(simd, rows, inputs, token, &mut out[token..], prefetch)
        } else {
            multiply_block::<S, KIND, 1>(simd, rows, inputs, token, &mut out[token..], prefetch)
        };
    }
}

/// Multiplies `COUNT` tokens, and returns that count.
#[inline(always)]
fn multiply_block<S: Simd, const KIND: u32, const COUNT: usize>(
    simd: S,
    &Rows { kind, rows, first_row }: &Rows,
    inputs: Inputs,
    first_token: usize,
    out: &mut [Tile],
    prefetch: &mut Prefetch,
) -> usize {
    let tokens: [&[f32]; COUNT] = std::array::from_fn(|token| inputs.floats_of(first_token + token));
    let value_bytes = if KIND == F32 { 4 } else { 2 };
    let step = if KIND == BF16_DOT { 2 * S::LANES } else { S::LANES };
    let whole = inputs.width / step * step;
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
        prefetch.step(simd);
        for (row, bytes) in rows.iter().enumerate() {
            let at = bytes.as_ptr().wrapping_add(column * value_bytes);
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
            out[token][first_row + row] = simd.reduce_sum(sums[token][row]);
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

/// The dot product of the columns that are left after the last whole vector.
#[cold]
fn short_dot(kind: TensorType, bytes: &[u8], values: &[f32]) -> f32 {
    let weights = &mut [0.0; 2 * crate::simd::MAX_LANES][..values.len()];
    kind.dequantize(bytes, weights);
    weights.iter().zip(values).map(|(weight, value)| weight * value).sum()
}
