//! Activations as the multiplications take them, and their quantization to bytes.

use bytemuck::{Pod, Zeroable};

use crate::simd::{NarrowSimd, Simd};

/// Values that share a scale.
pub const GROUP: usize = 32;
/// Values that are unpacked together.
pub const SPAN: usize = 256;
pub const SPAN_GROUPS: usize = SPAN / GROUP;

/// 256 activations in 8 bits, with a scale for each group of 32. One format serves every type of weight, so
/// an input is quantized once whatever mix of types it meets.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Span {
    pub codes: [[i8; GROUP]; SPAN_GROUPS],
    pub scales: [f32; SPAN_GROUPS],
    /// Minus the sum of each group's values: what a minimum of 1 adds.
    pub negated_totals: [f32; SPAN_GROUPS],
    /// Minus the sum of the codes in the first and in the second half of each group: what a zero of 1 adds.
    pub negated_half_sums: [[i32; SPAN_GROUPS]; 2],
}

/// The rows of activations that one multiplication reads.
#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    /// Rows of `width` values, for weights that are floats.
    pub floats: &'a [f32],
    /// The same rows in whole spans, padded with zeros, for quantized weights.
    pub spans: &'a [Span],
    pub width: usize,
    /// Which rows to multiply, in order.
    pub picks: &'a [u32],
}

impl<'a> Inputs<'a> {
    #[inline(always)]
    pub fn floats_of(&self, pick: usize) -> &'a [f32] {
        &self.floats[self.picks[pick] as usize * self.width..][..self.width]
    }

    #[inline(always)]
    pub fn spans_of(&self, pick: usize) -> &'a [Span] {
        let length = self.width.div_ceil(SPAN);
        &self.spans[self.picks[pick] as usize * length..][..length]
    }
}

/// Quantizes `values` into one group of a span. A NaN among them becomes the scale, and so is not lost.
///
/// # Safety
/// `span` must be valid, and nothing else may use that group of it. Other groups are not touched.
#[inline(always)]
pub unsafe fn quantize_group<S: Simd>(simd: S, values: &[f32; GROUP], span: *mut Span, group: usize) {
    let narrow = simd.narrow();
    let mut floats = [narrow.splat(0.0); 4];
    for (vector, eight) in floats.iter_mut().zip(values.as_chunks::<8>().0) {
        // SAFETY: a narrow vector is eight values.
        *vector = unsafe { narrow.load(eight.as_ptr()) };
    }
    let scale = narrow.magnitude(floats) * (1.0 / 127.0);
    let inverse = narrow.splat(if scale >= f32::MIN_POSITIVE { scale.recip() } else { 0.0 });
    let mut codes = [narrow.splat_int(0); 4];
    for (codes, vector) in codes.iter_mut().zip(floats) {
        *codes = narrow.round(narrow.mul(vector, inverse));
    }
    let first = -narrow.sum_eight(narrow.to_floats(narrow.add_ints(codes[0], codes[1])));
    let second = -narrow.sum_eight(narrow.to_floats(narrow.add_ints(codes[2], codes[3])));
    // SAFETY: the caller gave us this group, and its codes are one narrow vector.
    unsafe {
        narrow.store_ints((&raw mut (*span).codes[group]).cast(), narrow.pack_bytes(codes));
        (*span).scales[group] = scale;
        (*span).negated_totals[group] = (first + second) * scale;
        (*span).negated_half_sums[0][group] = first as i32;
        (*span).negated_half_sums[1][group] = second as i32;
    }
}

/// Quantizes a row, and pads it with zeros to the end of `spans`.
#[inline(always)]
pub fn quantize<S: Simd>(simd: S, values: &[f32], spans: &mut [Span]) {
    let groups = values.as_chunks::<GROUP>().0;
    for (index, span) in spans.iter_mut().enumerate() {
        for group in 0..SPAN_GROUPS {
            let values = groups.get(index * SPAN_GROUPS + group).unwrap_or(&[0.0; GROUP]);
            // SAFETY: the span is borrowed exclusively.
            unsafe { quantize_group(simd, values, span, group) };
        }
    }
}
