//! Quantized weights times one token: the kernel of decode, which is bound by memory.
//!
//! It walks each row as it lies in the file, so the weights are one sequential stream.

use super::super::simd::{Eight, NarrowSimd, Simd, eight_times};
use super::formats::{Format, PaddedSpan, add_products, multipliable_codes, zero};
use super::inputs::{SPAN, Span};
use super::{Tile, Weights};

/// Far enough ahead to hide the memory's latency, and across page boundaries, where the CPU stops guessing.
const PREFETCH_BYTES: usize = 1536;

#[inline(always)]
pub fn multiply<S: Simd, F: Format>(simd: S, weights: Weights, input: &[Span], out: &mut Tile) {
    let narrow = simd.narrow();
    let (whole_spans, row_bytes) = (weights.width / SPAN, F::KIND.bytes_for(weights.width));
    let (whole, partial) = input.split_at(whole_spans);
    for (row, out) in weights.bytes.chunks_exact(row_bytes).zip(out) {
        let mut sums = Sums::<S> { products: [simd.splat(0.0); 2], offsets: narrow.splat(0.0) };
        for (index, input) in whole.iter().enumerate() {
            let span = row.as_ptr().wrapping_add(index * F::SPAN_BYTES);
            for line in 0..F::SPAN_BYTES.div_ceil(64) {
                simd.prefetch(span.wrapping_add(PREFETCH_BYTES + line * 64));
            }
            // SAFETY: the row has `whole_spans` spans.
            unsafe { sums.add::<F>(simd, span, input) };
        }
        if F::KIND.block().0 < SPAN
            && let [input] = partial
        {
            // SAFETY: a padded span is a whole one.
            unsafe {
                sums.add::<F>(simd, PaddedSpan::new(&row[whole_spans * F::SPAN_BYTES..]).as_ptr(), input)
            };
        }
        let products = simd.fold(simd.add(sums.products[0], sums.products[1]));
        let offset_unit = narrow.splat(zero::<S, F>().max(1) as f32);
        *out = narrow.sum_eight(narrow.mul_add(sums.offsets, offset_unit, products));
    }
}

struct Sums<S: Simd> {
    /// Two, so that an addition need not wait for the one before.
    products: [S::Floats; 2],
    /// What the minimums add, or what a zero of 1 would.
    offsets: Eight<S>,
}

impl<S: Simd> Sums<S> {
    #[inline(always)]
    unsafe fn add<F: Format>(&mut self, simd: S, span: *const u8, input: &Span) {
        let narrow = simd.narrow();
        let mut scales = [[0.0; 8]; 2];
        // SAFETY: the caller vouches for the span; every other pointer is to an array of a vector's size.
        unsafe {
            let own = F::scales(simd, span);
            let (input_scales, has_offsets) =
                (narrow.load(input.scales.as_ptr()), F::HAS_MINIMUMS || zero::<S, F>() != 0);
            let offsets = if F::HAS_MINIMUMS { own.minimums } else { own.scales };
            for half in 0..1 + usize::from(F::HAS_HALVES) {
                narrow.store(scales[half].as_mut_ptr(), narrow.mul(own.scales[half], input_scales));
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
                    let codes = multipliable_codes::<S, F>(simd, span, group);
                    let inputs = simd.load_ints(input.codes[group..].as_ptr().cast());
                    let none = simd.splat_int(0);
                    let dots =
                        simd.close_sum(none, add_products::<S, F>(simd, simd.open_sum(none), codes, inputs));
                    let scale = match F::HAS_HALVES {
                        true => simd.spread::<true>(&scales, group),
                        false => simd.spread::<false>(&scales, group),
                    };
                    let sum = &mut self.products[vector % 2];
                    *sum = simd.mul_add(simd.to_floats(dots), scale, *sum);
                }
            });
        }
    }
}
