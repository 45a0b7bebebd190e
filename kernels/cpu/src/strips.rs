//! The small matrix multiplication within attention and the delta rule: rows of floats times a *strip*, which is a
//! row-major matrix of 32 columns. Each float is broadcast and multiplied with a row of the strip, so no sum crosses
//! lanes.
//!
//! A strip holds floats, or the codes of a [`CacheType`]. The f16 scales of a quantized type follow all the codes. In a
//! strip of keys, each column has a scale for each 32 rows. In a strip of values, each row has one scale.

use std::mem::MaybeUninit;

use half::f16;
use preheat_quant::CacheType;

use crate::simd::{Simd, compiled};

/// The number of columns in a strip.
pub const STRIP: usize = 32;

// The values of the `KIND` parameter, which says how a strip is stored.
pub(crate) const F16: u8 = 0;
pub(crate) const Q8_0_KEYS: u8 = 1;
pub(crate) const Q8_0_VALUES: u8 = 2;
pub(crate) const F32: u8 = 3;

/// So many rows of a strip are decoded at once.
const DECODED_ROWS: usize = 64;

/// Evaluates `$body` with the [`CacheType`] in `$kind` as a constant, so that no inner loop tests it.
macro_rules! with_constant {
    ($kind:ident, $body:expr) => {
        $crate::strips::with_constant!($kind, $body, F16 Q8_0 BF16 Q4_0)
    };
    ($kind:ident, $body:expr, $($name:ident)+) => {
        match $kind {
            $(preheat_quant::CacheType::$name => {
                let $kind = preheat_quant::CacheType::$name;
                $body
            })+
        }
    };
}
pub(crate) use with_constant;

/// Loads a vector of a cache's values from the code `first` on, without their scale.
///
/// # Safety
/// `codes` must have those codes, and `first` must be even.
#[inline(always)]
pub(crate) unsafe fn load_codes<S: Simd>(
    simd: S,
    kind: CacheType,
    codes: *const f16,
    first: usize,
) -> S::Floats {
    // SAFETY: the caller vouches for the codes.
    unsafe {
        let from = codes.byte_add(kind.code_bytes(first));
        match kind {
            CacheType::F16 => simd.load_f16(from.cast()),
            CacheType::BF16 => simd.load_bf16(from.cast()),
            CacheType::Q8_0 => simd.load_signed_bytes(from.cast()),
            CacheType::Q4_0 => {
                // Each eight lanes take their codes from one word.
                let low = simd.narrow().splat_int(from.cast::<i32>().read_unaligned());
                let high = simd.narrow().splat_int(from.cast::<i32>().add(S::LANES / 8 - 1).read_unaligned());
                let shifted = simd.shift_lanes(simd.join([low, high]), [0, 4, 8, 12, 16, 20, 24, 28]);
                simd.sub(simd.to_floats(simd.and(shifted, simd.splat_int(15))), simd.splat(8.0))
            }
        }
    }
}

/// Loads a vector from a strip of keys that has `width` rows.
///
/// # Safety
/// The strip must be whole, and the vector must lie within one of its rows.
#[inline(always)]
pub(crate) unsafe fn load_keys<S: Simd>(
    simd: S,
    kind: CacheType,
    (strip, width): (&[f16], usize),
    row: usize,
    column: usize,
) -> S::Floats {
    // SAFETY: the caller vouches for the row, and each row has scales.
    unsafe {
        let codes = load_codes(simd, kind, strip.as_ptr(), row * STRIP + column);
        if !kind.is_quantized() {
            return codes;
        }
        let scales = strip.as_ptr().byte_add(kind.code_bytes(width * STRIP));
        simd.mul(codes, simd.load_f16(scales.add(row / STRIP * STRIP + column).cast()))
    }
}

/// The product of a left matrix with a strip.
pub(crate) struct Product<'a> {
    /// The number of rows of the left matrix, and so of the result.
    pub rows: usize,
    pub left: &'a [f32],
    /// The width of the left matrix, which is also the number of rows that a cache's strip has room for.
    pub left_width: usize,
    /// The strip's memory, which is typed as f16 whatever it holds.
    pub strip: &'a [f16],
    /// How many of the strip's rows to multiply.
    pub depth: usize,
    /// The distance, in f16 units, from this strip to the one that is prefetched meanwhile.
    pub prefetch_offset: isize,
    /// As in BLAS, what the result is multiplied by before the product is added. With `None` it is overwritten.
    pub beta: Option<f32>,
}

impl Product<'_> {
    /// Like [`add_to`](Self::add_to) for a strip of a cache's keys, or else of its values.
    #[inline(always)]
    pub fn add_stored_to<S: Simd, const KEYS: bool>(
        &self,
        simd: S,
        kind: CacheType,
        sums: &mut [f32],
        stride: usize,
    ) {
        match kind {
            CacheType::F16 => self.add_to::<S, F16>(simd, sums, stride),
            CacheType::Q8_0 if KEYS => self.add_to::<S, Q8_0_KEYS>(simd, sums, stride),
            CacheType::Q8_0 => self.add_to::<S, Q8_0_VALUES>(simd, sums, stride),
            CacheType::BF16 | CacheType::Q4_0 => {
                Self { ..*self }.add_decoded_to(simd, kind, KEYS, sums, stride)
            }
        }
    }

    /// Decodes the strip into floats first. A multiplication for each further type would take long to compile.
    fn add_decoded_to<S: Simd>(
        &self,
        simd: S,
        kind: CacheType,
        has_keys: bool,
        sums: &mut [f32],
        stride: usize,
    ) {
        let storage = &mut [MaybeUninit::uninit(); DECODED_ROWS * STRIP];
        for first in (0..self.depth).step_by(DECODED_ROWS) {
            let depth = DECODED_ROWS.min(self.depth - first);
            let out = &mut storage[..depth * STRIP];
            let floats = compiled!(simd, with_constant!(kind, self.decode(simd, kind, has_keys, first, out)));
            let strip = bytemuck::cast_slice(floats);
            let beta = if first == 0 { self.beta } else { Some(1.0) };
            Product { left: &self.left[first..], strip, depth, beta, ..*self }
                .add_floats_to(simd, sums, stride);
        }
    }

    /// Fills `out` with the strip's rows from `first` on.
    #[inline(always)]
    fn decode<'a, S: Simd>(
        &self,
        simd: S,
        kind: CacheType,
        has_keys: bool,
        first: usize,
        out: &'a mut [MaybeUninit<f32>],
    ) -> &'a [f32] {
        let width = self.left_width;
        let row_length = kind.code_bytes(STRIP) / size_of::<f16>();
        let (codes, scales) = self.strip.split_at(width * row_length);
        let scale_count = if has_keys { width.next_multiple_of(STRIP) } else { width };
        assert!(self.depth <= width && (scales.len() == scale_count || !kind.is_quantized()));
        let mut factors = [0.0; STRIP];
        // SAFETY: the rows and their scales were just checked, and all of `out` is written.
        unsafe {
            for (row, out) in (first..).zip(out.chunks_exact_mut(STRIP)) {
                simd.prefetch(
                    codes.as_ptr().add(row * row_length).wrapping_offset(self.prefetch_offset).cast(),
                );
                if kind.is_quantized() && row % STRIP == 0 {
                    for at in (0..STRIP).step_by(S::LANES) {
                        simd.store(
                            factors.as_mut_ptr().add(at),
                            simd.load_f16(scales.as_ptr().add(row + at).cast()),
                        );
                    }
                }
                for column in (0..STRIP).step_by(S::LANES) {
                    let values = load_codes(simd, kind, codes.as_ptr(), row * STRIP + column);
                    let scaled = match kind.is_quantized() {
                        false => values,
                        true if has_keys => simd.mul(values, simd.load(factors.as_ptr().add(column))),
                        true => simd.mul(values, simd.splat(factors[row % STRIP])),
                    };
                    simd.store(out.as_mut_ptr().add(column).cast(), scaled);
                }
            }
            out.assume_init_ref()
        }
    }

    /// Like [`add_to`](Self::add_to) for a strip of floats, but compiled only once for all its callers.
    pub fn add_floats_to<S: Simd>(&self, simd: S, sums: &mut [f32], stride: usize) {
        compiled!(simd, Self { ..*self }.add_to::<S, F32>(simd, sums, stride));
    }

    /// Adds the product to `sums`, whose rows lie `stride` apart.
    #[inline(always)]
    pub fn add_to<S: Simd, const KIND: u8>(&self, simd: S, sums: &mut [f32], stride: usize) {
        let mut row = 0;
        while row < self.rows {
            let sums = &mut sums[row * stride..];
            // A block has as many sums as fit in the registers, and if possible enough to hide an addition's latency.
            row += match (self.rows - row, S::LANES) {
                (12.., 16) => self.block::<S, KIND, 12, 2>(simd, row, sums, stride),
                (8..12, 16) => self.block::<S, KIND, 8, 2>(simd, row, sums, stride),
                (6 | 7 | 9.., _) => self.block::<S, KIND, 6, 2>(simd, row, sums, stride),
                (4.., _) => self.block::<S, KIND, 4, 2>(simd, row, sums, stride),
                (2.., 8) => self.block::<S, KIND, 2, 4>(simd, row, sums, stride),
                (2.., _) => self.block::<S, KIND, 2, 2>(simd, row, sums, stride),
                _ => self.block::<S, KIND, 1, 2>(simd, row, sums, stride),
            };
        }
    }

    /// Computes `ROWS` rows, `VECTORS` vectors of columns at a time, and returns `ROWS`.
    #[inline(always)]
    fn block<S: Simd, const KIND: u8, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        first_row: usize,
        sums: &mut [f32],
        stride: usize,
    ) -> usize {
        let width = self.left_width;
        let (row_length, scale_count) = match KIND {
            F16 => (STRIP, 0),
            Q8_0_KEYS => (STRIP / 2, width.next_multiple_of(STRIP)),
            Q8_0_VALUES => (STRIP / 2, width),
            _ => (2 * STRIP, 0),
        };
        let (strip, scales) = self.strip.split_at(if KIND == F32 { self.depth } else { width } * row_length);
        let left = self.left[first_row * width..][..(ROWS - 1) * width + self.depth].as_ptr();
        let sums = sums[..(ROWS - 1) * stride + STRIP].as_mut_ptr();
        assert!(
            self.depth <= width
                && VECTORS * S::LANES <= STRIP
                && (KIND == F32 || scales.len() == scale_count)
        );
        for column in (0..STRIP).step_by(VECTORS * S::LANES) {
            let mut block = [[simd.splat(0.0); VECTORS]; ROWS];
            // SAFETY: the slices above cover `ROWS` rows, and the columns stay within a strip.
            unsafe {
                let mut factors = [0.0; STRIP];
                for depth in 0..self.depth {
                    let strip_row = strip.as_ptr().add(depth * row_length);
                    if KIND != F32 {
                        simd.prefetch(strip_row.wrapping_offset(self.prefetch_offset).cast());
                    }
                    if matches!(KIND, Q8_0_KEYS | Q8_0_VALUES) && depth % STRIP == 0 {
                        for at in (0..STRIP).step_by(S::LANES) {
                            simd.store(
                                factors.as_mut_ptr().add(at),
                                simd.load_f16(scales.as_ptr().add(depth + at).cast()),
                            );
                        }
                    }
                    let mut right = [simd.splat(0.0); VECTORS];
                    for (vector, right) in right.iter_mut().enumerate() {
                        let at = column + vector * S::LANES;
                        *right = match KIND {
                            F16 => simd.load_f16(strip_row.add(at).cast()),
                            Q8_0_KEYS => simd.mul(
                                simd.load_signed_bytes(strip_row.cast::<i8>().add(at)),
                                simd.load(factors.as_ptr().add(at)),
                            ),
                            Q8_0_VALUES => simd.mul(
                                simd.load_signed_bytes(strip_row.cast::<i8>().add(at)),
                                simd.splat(factors[depth % STRIP]),
                            ),
                            _ => simd.load(strip_row.cast::<f32>().add(at)),
                        };
                    }
                    for (row, block) in block.iter_mut().enumerate() {
                        let left = simd.splat(*left.add(row * width + depth));
                        for (sum, right) in block.iter_mut().zip(right) {
                            *sum = simd.mul_add(left, right, *sum);
                        }
                    }
                }
                for (row, block) in block.into_iter().enumerate() {
                    for (vector, sum) in block.into_iter().enumerate() {
                        let at = sums.add(row * stride + column + vector * S::LANES);
                        match self.beta {
                            Some(beta) => simd.store(at, simd.mul_add(simd.load(at), simd.splat(beta), sum)),
                            None => simd.store(at, sum),
                        }
                    }
                }
            }
        }
        ROWS
    }
}
