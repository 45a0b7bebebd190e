//! Quantized weights times one token: the kernel of decode, which is bound by memory.
//!
//! It walks each row as it lies in the file, so the weights are one sequential stream.

use std::mem::MaybeUninit;

use super::super::simd::{Eight, MAX_LANES, Simd, eight_times};
use super::formats::{Format, PaddedSpan, add_products, multipliable_codes, safe_steps, zero};
use super::inputs::{GROUP, SPAN, Span};
use super::{TILE_ROWS, Tile, Weights};

/// Far enough ahead to hide the memory's latency, and across page boundaries, where the CPU stops guessing.
const PREFETCH_BYTES: usize = 4096;

#[inline(always)]
pub fn multiply<S: Simd, F: Format>(simd: S, weights: Weights, input: &[Span], out: &mut Tile) {
    let narrow = simd.narrow();
    let (whole_spans, row_bytes) = (weights.width / SPAN, F::KIND.bytes_for(weights.width));
    let (whole, partial) = input.split_at(whole_spans);
    let present: [i32; 8] = std::array::from_fn(|group| -i32::from(group * GROUP < weights.width % SPAN));
    // SAFETY: the array is one narrow vector.
    let present = unsafe { narrow.load_ints(present.as_ptr().cast()) };
    let (mut rows, mut rest) = ([narrow.splat(0.0); TILE_ROWS], weights.bytes);
    for lanes in &mut rows {
        let from_row = rest;
        let Some(row) = rest.split_off(..row_bytes) else { break };
        let mut sums = Sums::<S> {
            products: [simd.splat(0.0); 2],
            totals: narrow.splat(0.0),
            offsets: narrow.splat(0.0),
        };
        for (index, input) in whole.iter().enumerate() {
            let span = row.as_ptr().wrapping_add(index * F::SPAN_BYTES);
            for line in 0..F::SPAN_BYTES.div_ceil(64) {
                simd.prefetch(span.wrapping_add(PREFETCH_BYTES + line * 64));
            }
            // SAFETY: the row has `whole_spans` spans.
            unsafe { sums.add::<F>(simd, span, input, None) };
        }
        if F::KIND.block().0 < SPAN
            && let [input] = partial
        {
            let (blocks, padded) = (&from_row[whole_spans * F::SPAN_BYTES..], &mut MaybeUninit::uninit());
            // SAFETY: that is a whole span.
            unsafe { sums.add::<F>(simd, PaddedSpan::whole::<F>(blocks, padded), input, Some(present)) };
        }
        let products = match Sums::<S>::has_totals::<F>(simd) {
            true => sums.totals,
            false => simd.fold(simd.add(sums.products[0], sums.products[1])),
        };
        *lanes = narrow.mul_add(sums.offsets, narrow.splat(zero::<S, F>().max(1) as f32), products);
    }
    // Eight rows at once: adding up the lanes of one is a long chain, which would hold up the next row.
    for (rows, out) in rows.as_chunks::<8>().0.iter().zip(out.as_chunks_mut::<8>().0) {
        let mut square = [narrow.splat_int(0); MAX_LANES];
        eight_times!(|row| { square[row] = narrow.bits(rows[row]) });
        narrow.transpose(&mut square);
        let mut sums = narrow.splat(0.0);
        eight_times!(|lane| { sums = narrow.add(sums, narrow.as_floats(square[lane])) });
        // SAFETY: the chunk is one narrow vector.
        unsafe { narrow.store(out.as_mut_ptr(), sums) };
    }
}

struct Sums<S: Simd> {
    /// Two, so that an addition need not wait for the one before.
    products: [S::Floats; 2],
    /// In their place, where each group's products are added up before they are scaled.
    totals: Eight<S>,
    /// What the minimums add, or what a zero of 1 would.
    offsets: Eight<S>,
}

impl<S: Simd> Sums<S> {
    #[inline(always)]
    fn has_totals<F: Format>(simd: S) -> bool {
        simd.group_totals::<false>([simd.splat_int(0); 8], const { safe_steps::<S, F>() }).is_some()
    }

    /// If the row ends within the span, `present` has all ones for each group before that.
    #[inline(always)]
    unsafe fn add<F: Format>(
        &mut self,
        simd: S,
        span: *const u8,
        input: &Span,
        present: Option<<S::Narrow as Simd>::Ints>,
    ) {
        let (narrow, none) = (simd.narrow(), simd.splat_int(0));
        let (mut scales, mut partials) = ([[0.0; 8]; 2], [none; 8]);
        // SAFETY: the caller vouches for the span; every other pointer is to an array of a vector's size.
        unsafe {
            let (notes, mut own) = (F::notes(simd, span), F::scales(simd, span));
            if let Some(present) = present {
                for factors in own.scales.iter_mut().chain(&mut own.minimums) {
                    *factors = narrow.as_floats(narrow.and(narrow.bits(*factors), present));
                }
            }
            let (input_scales, has_offsets) =
                (narrow.load(input.scales.as_ptr()), F::HAS_MINIMUMS || zero::<S, F>() != 0);
            let offsets = if F::HAS_MINIMUMS { own.minimums } else { own.scales };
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
            eight_times!(|vector| {
                let group = vector * S::LANES / 8;
                if group < 8 {
                    let codes = simd.in_order(multipliable_codes::<S, F>(simd, span, &notes, group));
                    let inputs = simd.load_ints(input.codes[group..].as_ptr().cast());
                    partials[vector] = add_products::<S, F>(simd, simd.open_sum(none), codes, inputs);
                    if !Self::has_totals::<F>(simd) {
                        let scale = match F::HAS_HALVES {
                            true => simd.spread::<true>(&scales, group),
                            false => simd.spread::<false>(&scales, group),
                        };
                        let sum = &mut self.products[vector % 2];
                        *sum =
                            simd.mul_add(simd.to_floats(simd.close_sum(none, partials[vector])), scale, *sum);
                    }
                }
            });
            let totals = match F::HAS_HALVES {
                true => simd.group_totals::<true>(partials, const { safe_steps::<S, F>() }),
                false => simd.group_totals::<false>(partials, const { safe_steps::<S, F>() }),
            };
            if let Some(totals) = totals {
                for half in 0..1 + usize::from(F::HAS_HALVES) {
                    self.totals =
                        narrow.mul_add(totals[half], narrow.load(scales[half].as_ptr()), self.totals);
                }
            }
        }
    }
}
