//! Quantized weights times one or two tokens: the kernel of decode, which is bound by memory.
//!
//! It walks each row as it lies in the file, so the weights are one sequential stream.

use std::mem::MaybeUninit;

use super::formats::{Format, Notes, PaddedSpan, Scales, add_products, multipliable_codes, safe_steps, zero};
use super::inputs::{GROUP, SPAN, Span};
use super::{TILE_ROWS, Tile, Weights};
use crate::simd::{Eight, MAX_LANES, Simd, eight_times};

/// Far enough ahead to hide the memory's latency, and across page boundaries, where the CPU stops guessing. Twice
/// as far costs Q8_0 6% on Zen 3.
const PREFETCH_BYTES: usize = 2048;

#[inline(always)]
pub fn multiply<S: Simd, F: Format, const TOKENS: usize>(
    simd: S,
    weights: Weights,
    inputs: [&[Span]; TOKENS],
    out: &mut [Tile],
) {
    let narrow = simd.narrow();
    let (whole_spans, row_bytes) = (weights.width / SPAN, F::KIND.bytes_for(weights.width));
    assert!(
        weights.bytes.len() >= row_bytes
            && inputs.iter().all(|input| input.len() == weights.width.div_ceil(SPAN))
    );
    let present: [i32; 8] = std::array::from_fn(|group| -i32::from(group * GROUP < weights.width % SPAN));
    // SAFETY: the array is one narrow vector.
    let present = unsafe { narrow.load_ints(present.as_ptr().cast()) };
    let (mut rows, mut rest) = ([[narrow.splat(0.0); TOKENS]; TILE_ROWS], weights.bytes);
    // A span's notes are made while the one before is multiplied: its look-ups would otherwise all wait for them.
    let last_span = weights.bytes[weights.bytes.len().saturating_sub(F::SPAN_BYTES)..].as_ptr();
    // SAFETY: a tile has a row, and the rows of a type with notes are whole spans.
    let (mut notes, mut turn) = ([unsafe { F::notes(simd, weights.bytes.as_ptr()) }; 2], 0);
    for lanes in &mut rows {
        let from_row = rest;
        let Some(row) = rest.split_off(..row_bytes) else { break };
        let (products, none) = ([simd.splat(0.0); 2], narrow.splat(0.0));
        let mut sums = [Sums::<S> { products, totals: none, offsets: none }; TOKENS];
        for index in 0..whole_spans {
            let span = row.as_ptr().wrapping_add(index * F::SPAN_BYTES);
            for line in 0..F::SPAN_BYTES.div_ceil(64) {
                simd.prefetch(span.wrapping_add(PREFETCH_BYTES + line * 64));
            }
            // SAFETY: the row and the inputs have `whole_spans` spans.
            unsafe {
                notes[turn ^ 1] = F::notes(simd, span.wrapping_add(F::SPAN_BYTES).min(last_span));
                add_span::<S, F, TOKENS>(simd, &mut sums, span, &notes[turn], inputs, index, None);
            }
            turn ^= 1;
        }
        if F::KIND.block().0 < SPAN && !weights.width.is_multiple_of(SPAN) {
            let (blocks, padded) = (&from_row[whole_spans * F::SPAN_BYTES..], &mut MaybeUninit::uninit());
            let span = PaddedSpan::whole::<F>(blocks, padded);
            // SAFETY: that is a whole span, and the inputs have one more.
            unsafe {
                add_span::<S, F, TOKENS>(
                    simd,
                    &mut sums,
                    span,
                    &notes[turn],
                    inputs,
                    whole_spans,
                    Some(present),
                )
            };
        }
        for (lanes, sums) in lanes.iter_mut().zip(sums) {
            let products = match has_totals::<S, F>(simd) {
                true => sums.totals,
                false => simd.fold(simd.add(sums.products[0], sums.products[1])),
            };
            *lanes = narrow.mul_add(sums.offsets, narrow.splat(zero::<S, F>().max(1) as f32), products);
        }
    }
    // Eight rows at once: adding up the lanes of one is a long chain, which would hold up the next row.
    for (token, out) in out[..TOKENS].iter_mut().enumerate() {
        for (rows, out) in rows.as_chunks::<8>().0.iter().zip(out.as_chunks_mut::<8>().0) {
            let mut square = [narrow.splat_int(0); MAX_LANES];
            eight_times!(|row| { square[row] = narrow.bits(rows[row][token]) });
            narrow.transpose(&mut square);
            let mut sums = narrow.splat(0.0);
            eight_times!(|lane| { sums = narrow.add(sums, narrow.as_floats(square[lane])) });
            // SAFETY: the chunk is one narrow vector.
            unsafe { narrow.store(out.as_mut_ptr(), sums) };
        }
    }
}

#[derive(Clone, Copy)]
struct Sums<S: Simd> {
    /// Two, so that an addition need not wait for the one before.
    products: [S::Floats; 2],
    /// In their place, where each group's products are added up before they are scaled.
    totals: Eight<S>,
    /// What the minimums add, or what a zero of 1 would.
    offsets: Eight<S>,
}

#[inline(always)]
fn has_totals<S: Simd, F: Format>(simd: S) -> bool {
    simd.group_totals::<false>([simd.splat_int(0); 8], const { safe_steps::<S, F>() }).is_some()
}

/// Adds a span's products with that of each input at `index`. If the row ends within the span, `present` has all
/// ones for each group before that.
#[inline(always)]
unsafe fn add_span<S: Simd, F: Format, const TOKENS: usize>(
    simd: S,
    sums: &mut [Sums<S>; TOKENS],
    span: *const u8,
    notes: &Notes<S>,
    inputs: [&[Span]; TOKENS],
    index: usize,
    present: Option<<S::Narrow as Simd>::Ints>,
) {
    let (narrow, none) = (simd.narrow(), simd.splat_int(0));
    let (mut scales, mut partials) = ([[[0.0; 8]; 2]; TOKENS], [[none; 8]; TOKENS]);
    // SAFETY: the caller vouches for the span and the index; every other pointer is to an array of a vector's size.
    unsafe {
        let mut own = F::scales(simd, span);
        if let Some(present) = present {
            for factors in own.scales.iter_mut().chain(&mut own.minimums) {
                *factors = narrow.as_floats(narrow.and(narrow.bits(*factors), present));
            }
        }
        for token in 0..TOKENS {
            sums[token].begin::<F>(simd, &own, inputs[token].get_unchecked(index), &mut scales[token]);
        }
        eight_times!(|vector| {
            let group = vector * S::LANES / 8;
            if group < 8 {
                let codes = multipliable_codes::<S, F>(simd, span, notes, group);
                let codes = if has_totals::<S, F>(simd) { simd.in_order(codes) } else { codes };
                for token in 0..TOKENS {
                    let input =
                        simd.load_ints(inputs[token].get_unchecked(index).codes[group..].as_ptr().cast());
                    let partial = add_products::<S, F>(simd, simd.open_sum(none), codes, input);
                    partials[token][vector] = partial;
                    if !has_totals::<S, F>(simd) {
                        let scale = match F::HAS_HALVES {
                            true => simd.spread::<true>(&scales[token], group),
                            false => simd.spread::<false>(&scales[token], group),
                        };
                        let sum = &mut sums[token].products[vector % 2];
                        let added = simd.mul_add(simd.to_floats(simd.close_sum(none, partial)), scale, *sum);
                        *sum = simd.as_floats(simd.in_order(simd.bits(added)));
                    }
                }
            }
        });
    }
    // Not a loop, which the compiler would leave rolled, with the partial sums in memory.
    sums[0].end::<F>(simd, partials[0], &scales[0]);
    if TOKENS == 2 {
        sums[TOKENS - 1].end::<F>(simd, partials[TOKENS - 1], &scales[TOKENS - 1]);
    }
}

impl<S: Simd> Sums<S> {
    /// Adds a span's offsets, and works out what its products are to be multiplied by.
    #[inline(always)]
    fn begin<F: Format>(&mut self, simd: S, own: &Scales<S>, input: &Span, scales: &mut [[f32; 8]; 2]) {
        let (narrow, has_offsets) = (simd.narrow(), F::HAS_MINIMUMS || zero::<S, F>() != 0);
        let offsets = if F::HAS_MINIMUMS { own.minimums } else { own.scales };
        // SAFETY: every pointer is to an array of a narrow vector's size.
        unsafe {
            let input_scales = narrow.load(input.scales.as_ptr());
            for half in 0..1 + usize::from(F::HAS_HALVES) {
                // The scales are a long chain. Started first, it runs beside the products.
                let scale = narrow.in_order(narrow.bits(narrow.mul(own.scales[half], input_scales)));
                narrow.store_ints(scales[half].as_mut_ptr().cast(), scale);
                if has_offsets && F::HAS_HALVES {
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

    /// Adds a span's products, unless each has been scaled already.
    #[inline(always)]
    fn end<F: Format>(&mut self, simd: S, partials: [S::Ints; 8], scales: &[[f32; 8]; 2]) {
        let totals = match F::HAS_HALVES {
            true => simd.group_totals::<true>(partials, const { safe_steps::<S, F>() }),
            false => simd.group_totals::<false>(partials, const { safe_steps::<S, F>() }),
        };
        let (narrow, Some(totals)) = (simd.narrow(), totals) else { return };
        for half in 0..1 + usize::from(F::HAS_HALVES) {
            // SAFETY: the array is one narrow vector.
            self.totals =
                narrow.mul_add(totals[half], unsafe { narrow.load(scales[half].as_ptr()) }, self.totals);
        }
    }
}
