//! Quantized weights times one or two tokens. This is the kernel of decode, which is bound by memory bandwidth.
//!
//! It walks each row as it lies in the file.

mod wide;

use std::mem::MaybeUninit;

use preheat_quant::TensorType;

use crate::formats::{
    Format, GridIndices, PaddedSpan, Scales, needs_unsigned, safe_steps, to_unsigned, zero_point,
};
use crate::inputs::{GROUP, Inputs, SPAN, SPAN_GROUPS, Span};
use crate::prefetch::{Ahead, Prefetch, STEP_BYTES, max_window_bytes};
use crate::simd::{MAX_LANES, NarrowFloats, NarrowInts, Simd, compiled, eight_steps, eight_times};
use crate::{TILE_ROWS, Tile, Weights};

/// Multiplies at most a tile of rows with each of the inputs, two tokens at a time.
pub fn multiply<S: Simd, F: Format>(
    simd: S,
    weights: Weights,
    inputs: Inputs,
    out: &mut [Tile],
    ahead: Ahead,
) {
    let mut token = 0;
    while token + 1 < out.len() {
        let pair = [inputs.spans_of(token), inputs.spans_of(token + 1)];
        let out = &mut out[token..];
        compiled!(simd, multiply_tokens::<S, F, 2>(simd, weights, pair, out, ahead));
        token += 2;
    }
    if token < out.len() {
        let single = [inputs.spans_of(token)];
        let out = &mut out[token..];
        compiled!(simd, multiply_tokens::<S, F, 1>(simd, weights, single, out, ahead));
    }
}

#[inline(always)]
fn multiply_tokens<S: Simd, F: Format, const TOKENS: usize>(
    simd: S,
    weights: Weights,
    inputs: [&[Span]; TOKENS],
    out: &mut [Tile],
    ahead: Ahead,
) {
    let narrow = simd.narrow();
    let whole_spans = weights.width / SPAN;
    let row_bytes = F::KIND.bytes_for(weights.width);
    let spans = weights.width.div_ceil(SPAN);
    assert!(
        weights.bytes.len() >= row_bytes && inputs[0].len() == spans && inputs[TOKENS - 1].len() == spans
    );
    // SAFETY: the array is one narrow vector long.
    let tail_mask = unsafe { narrow.load_ints(tail_mask(weights.width).as_ptr().cast()) };

    // The grid indices of a span are decoded while the span before it is multiplied, since all its look-ups would
    // otherwise wait for them. The two buffers take turns.
    let last_span = weights.bytes[weights.bytes.len().saturating_sub(F::SPAN_BYTES)..].as_ptr();
    // SAFETY: there is at least one row, and the rows of a type that reads grid indices are whole spans.
    let mut grids = [unsafe { F::grid_indices(simd, weights.bytes.as_ptr()) }; 2];
    let mut current = 0;

    let mut row_sums = [[narrow.splat(0.0); TOKENS]; TILE_ROWS];
    let mut rest = weights.bytes;
    let span_steps = const { F::SPAN_BYTES.div_ceil(STEP_BYTES) };
    let mut window_rows = TILE_ROWS;
    while window_rows > 1 && window_rows * row_bytes > max_window_bytes() {
        window_rows /= 2;
    }
    let mut prefetch = Prefetch::new(Ahead::new(&[]), 1);
    for (row_index, row_sum) in row_sums.iter_mut().enumerate() {
        let from_row = rest;
        let Some(row) = rest.split_off(..row_bytes) else { break };
        if row_index & (window_rows - 1) == 0 {
            let next = ahead.during(from_row, window_rows * row_bytes);
            prefetch = Prefetch::new(next, window_rows * spans * span_steps);
        }
        let zeros = narrow.splat(0.0);
        let mut sums = [Sums::<S> { products: [simd.splat(0.0); 2], totals: zeros, offsets: zeros }; TOKENS];
        for index in 0..whole_spans {
            let span = row.as_ptr().wrapping_add(index * F::SPAN_BYTES);
            for _ in 0..span_steps {
                prefetch.step(simd);
            }
            // SAFETY: the row and the inputs have `whole_spans` spans, and `last_span` keeps the next within the tile.
            unsafe {
                grids[current ^ 1] = F::grid_indices(simd, span.wrapping_add(F::SPAN_BYTES).min(last_span));
                add_span::<S, F, TOKENS>(simd, &mut sums, span, &grids[current], inputs, index, None);
            }
            current ^= 1;
        }
        if F::HAS_SHORT_BLOCKS && !weights.width.is_multiple_of(SPAN) {
            for _ in 0..span_steps {
                prefetch.step(simd);
            }
            let mut padded = MaybeUninit::uninit();
            let span = PaddedSpan::whole::<F>(&from_row[whole_spans * F::SPAN_BYTES..], &mut padded);
            let grid = &grids[current];
            // SAFETY: `span` is a whole span, and the inputs have one more than `whole_spans`.
            unsafe {
                add_span::<S, F, TOKENS>(simd, &mut sums, span, grid, inputs, whole_spans, Some(tail_mask))
            };
        }
        for token in 0..TOKENS {
            row_sum[token] = sums[token].finish::<F>(simd);
        }
    }
    reduce_rows(narrow, &row_sums, out);
}

/// All ones for each group of a row's last, partial span that lies within the row, and zeros for the others.
#[inline]
fn tail_mask(width: usize) -> [i32; SPAN_GROUPS] {
    std::array::from_fn(|group| -i32::from(group * GROUP < width % SPAN))
}

/// Adds up the lanes of each row's sum. Doing so for one row is a long chain of additions that would hold up the next
/// row, so eight rows are transposed and added at once.
#[inline(never)]
fn reduce_rows<N: Simd, const TOKENS: usize>(
    narrow: N,
    row_sums: &[[N::Floats; TOKENS]; TILE_ROWS],
    out: &mut [Tile],
) {
    compiled!(narrow, {
        for (token, out) in out[..TOKENS].iter_mut().enumerate() {
            for (rows, out) in row_sums.as_chunks::<8>().0.iter().zip(out.as_chunks_mut::<8>().0) {
                let mut square = [narrow.splat_int(0); MAX_LANES];
                eight_times!(|row| { square[row] = narrow.to_bits(rows[row][token]) });
                narrow.transpose(&mut square);
                let mut sums = narrow.splat(0.0);
                eight_times!(|lane| { sums = narrow.add(sums, narrow.as_floats(square[lane])) });
                // SAFETY: the chunk is one narrow vector long.
                unsafe { narrow.store(out.as_mut_ptr(), sums) };
            }
        }
    });
}

/// Adds the products of a span of weights with span `index` of each input. `tail_mask` is given if the row ends within
/// the span.
///
/// # Safety
/// `span` must point at a whole span, and each input must be longer than `index`.
#[inline(always)]
unsafe fn add_span<S: Simd, F: Format, const TOKENS: usize>(
    simd: S,
    sums: &mut [Sums<S>; TOKENS],
    span: *const u8,
    grid: &GridIndices<S>,
    inputs: [&[Span]; TOKENS],
    index: usize,
    tail_mask: Option<NarrowInts<S>>,
) {
    if const { S::LANES == 16 && TOKENS == 1 && matches!(F::KIND, TensorType::Q4_K | TensorType::Q2_K) } {
        // SAFETY: the caller vouches for the span and the index.
        return unsafe {
            let input = inputs[0].get_unchecked(index);
            match F::KIND {
                TensorType::Q4_K => wide::add_q4_k_span(simd, &mut sums[0].products, span, input),
                _ => wide::add_q2_k_span(simd, &mut sums[0].products, span, input),
            }
        };
    }
    let narrow = simd.narrow();
    let zeros = simd.splat_int(0);
    let mut scales = [[[0.0; 8]; 2]; TOKENS];
    let mut partials = [[zeros; 8]; TOKENS];
    // SAFETY: the caller vouches for the span and the index, and a vector that starts at `group` ends within the span.
    unsafe {
        let mut weight_scales = F::scales(simd, span);
        if let Some(mask) = tail_mask {
            // The groups past the row's end belong to the next row, whose NaN must not reach this one.
            for factors in weight_scales.scales.iter_mut().chain(&mut weight_scales.minimums) {
                *factors = narrow.as_floats(narrow.and(narrow.to_bits(*factors), mask));
            }
        }
        for token in 0..TOKENS {
            sums[token].begin::<F>(
                simd,
                &weight_scales,
                inputs[token].get_unchecked(index),
                &mut scales[token],
            );
        }
        eight_steps!(S, |vector| {
            let group = vector * S::LANES / 8;
            if group < SPAN_GROUPS {
                let mut quants = F::quants(simd, span, grid, group);
                if const { needs_unsigned::<S, F>() } {
                    quants = to_unsigned(simd, quants);
                }
                if const { !S::WIDE_SUMS } {
                    quants = simd.barrier(quants);
                }
                for token in 0..TOKENS {
                    let input =
                        simd.load_ints(inputs[token].get_unchecked(index).codes[group..].as_ptr().cast());
                    let partial = if F::IS_SIGNED {
                        simd.add_products::<true>(simd.open_sum(zeros), quants, input)
                    } else {
                        simd.add_products::<false>(simd.open_sum(zeros), quants, input)
                    };
                    if S::WIDE_SUMS {
                        let scale = if F::HAS_HALF_SCALES {
                            simd.broadcast_scales::<true>(&scales[token], group)
                        } else {
                            simd.broadcast_scales::<false>(&scales[token], group)
                        };
                        let sum = &mut sums[token].products[vector % 2];
                        let added = simd.mul_add(simd.to_floats(simd.close_sum(zeros, partial)), scale, *sum);
                        *sum = simd.as_floats(simd.barrier(simd.to_bits(added)));
                    } else {
                        partials[token][vector] = partial;
                    }
                }
            }
        });
    }
    if const { !S::WIDE_SUMS } {
        // The compiler would not unroll a loop over the tokens here, and would keep the partial sums in memory.
        sums[0].add_totals::<F>(simd, partials[0], &scales[0]);
        if const { TOKENS == 2 } {
            sums[TOKENS - 1].add_totals::<F>(simd, partials[TOKENS - 1], &scales[TOKENS - 1]);
        }
    }
}

/// The running sums of one row with one token.
#[derive(Clone, Copy)]
struct Sums<S: Simd> {
    /// With `WIDE_SUMS`, the scaled products. There are two, so that an addition need not wait for the one before.
    products: [S::Floats; 2],
    /// Without `WIDE_SUMS`, the scaled products, which are added up within each group before they are scaled.
    totals: NarrowFloats<S>,
    /// The correction for the minimums, or for a zero point of 1.
    offsets: NarrowFloats<S>,
}

impl<S: Simd> Sums<S> {
    /// Adds a span's offsets, and writes to `scales` what each group's integer products are to be multiplied by.
    #[inline(always)]
    fn begin<F: Format>(&mut self, simd: S, weights: &Scales<S>, input: &Span, scales: &mut [[f32; 8]; 2]) {
        let narrow = simd.narrow();
        let has_offsets = const { F::HAS_MINIMUMS || zero_point::<S, F>() != 0 };
        let offsets = if F::HAS_MINIMUMS { weights.minimums } else { weights.scales };
        // SAFETY: every pointer is to an array that is one narrow vector long.
        unsafe {
            let input_scales = narrow.load(input.scales.as_ptr());
            for half in 0..F::SCALES_PER_GROUP {
                // Unpacking the scales is a long chain. The barrier starts it first, so that it overlaps the products.
                let scale = narrow.barrier(narrow.to_bits(narrow.mul(weights.scales[half], input_scales)));
                narrow.store_ints(scales[half].as_mut_ptr().cast(), scale);
                if has_offsets && F::HAS_HALF_SCALES {
                    let sums =
                        narrow.to_floats(narrow.load_ints(input.negated_half_sums[half].as_ptr().cast()));
                    self.offsets =
                        narrow.mul_add(narrow.mul(offsets[half], input_scales), sums, self.offsets);
                } else if has_offsets {
                    self.offsets =
                        narrow.mul_add(offsets[0], narrow.load(input.negated_totals.as_ptr()), self.offsets);
                }
            }
        }
    }

    /// Adds up the 16-bit partial sums of each of a span's groups, scales them, and adds them to `totals`.
    #[inline(always)]
    fn add_totals<F: Format>(&mut self, simd: S, partials: [S::Ints; 8], scales: &[[f32; 8]; 2]) {
        let narrow = simd.narrow();
        let totals = if F::HAS_HALF_SCALES {
            simd.group_totals::<true>(partials, const { safe_steps::<S, F>() })
        } else {
            simd.group_totals::<false>(partials, const { safe_steps::<S, F>() })
        };
        for half in 0..F::SCALES_PER_GROUP {
            // SAFETY: the array is one narrow vector long.
            let scale = unsafe { narrow.load(scales[half].as_ptr()) };
            self.totals = narrow.mul_add(totals[half], scale, self.totals);
        }
    }

    /// Returns eight lanes whose sum is the row's dot product.
    #[inline(always)]
    fn finish<F: Format>(&self, simd: S) -> NarrowFloats<S> {
        let narrow = simd.narrow();
        let products =
            if S::WIDE_SUMS { simd.fold(simd.add(self.products[0], self.products[1])) } else { self.totals };
        let offset_factor = const { zero_point::<S, F>() }.max(1) as f32;
        narrow.mul_add(self.offsets, narrow.splat(offset_factor), products)
    }
}
