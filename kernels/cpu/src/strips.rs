//! Rows of floats times a *strip*: lines of 32 columns. Each float is broadcast, so no sum crosses lanes.
//!
//! A line is 32 f16 or f32 values. For q8_0 it is 32 bytes, and f16 scales follow all the lines: for keys a line
//! of them for each 32 lines, and for values one for each line.

use half::f16;

use crate::simd::Simd;

pub const STRIP: usize = 32;

/// The kinds of strip.
pub const HALVES: u8 = 0;
pub const KEY_BYTES: u8 = 1;
pub const VALUE_BYTES: u8 = 2;
pub const FLOATS: u8 = 3;

pub struct Product<'a> {
    pub rows: usize,
    pub left: &'a [f32],
    /// Also the lines that the strip has room for.
    pub left_width: usize,
    /// In units of an f16, whatever its kind.
    pub strip: &'a [f16],
    /// The lines to multiply.
    pub depth: usize,
    /// How many such units on the strip lies that is to be fetched meanwhile.
    pub ahead: isize,
    /// What the sums are multiplied by before the product is added. With `None` it replaces them.
    pub keep: Option<f32>,
}

impl Product<'_> {
    /// The rows of `sums` lie `stride` apart.
    #[inline(always)]
    pub fn add_to<S: Simd, const KIND: u8>(&self, simd: S, sums: &mut [f32], stride: usize) {
        let mut row = 0;
        while row < self.rows {
            let sums = &mut sums[row * stride..];
            // As many sums as there are registers for, and at least enough to hide the latency of one.
            row += match (self.rows - row, S::LANES) {
                (6 | 7 | 9.., _) => self.block::<S, KIND, 6, 2>(simd, row, sums, stride),
                (4.., _) => self.block::<S, KIND, 4, 2>(simd, row, sums, stride),
                (2.., 8) => self.block::<S, KIND, 2, 4>(simd, row, sums, stride),
                (2.., _) => self.block::<S, KIND, 2, 2>(simd, row, sums, stride),
                _ => self.block::<S, KIND, 1, 2>(simd, row, sums, stride),
            };
        }
    }

    /// Does `ROWS` rows, `VECTORS` vectors of columns at a time, and returns `ROWS`.
    #[inline(always)]
    fn block<S: Simd, const KIND: u8, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        first_row: usize,
        sums: &mut [f32],
        stride: usize,
    ) -> usize {
        let width = self.left_width;
        let (line_length, scale_count) = match KIND {
            HALVES => (STRIP, 0),
            KEY_BYTES => (STRIP / 2, width.next_multiple_of(STRIP)),
            VALUE_BYTES => (STRIP / 2, width),
            _ => (2 * STRIP, 0),
        };
        let (lines, scales) = self.strip.split_at(width * line_length);
        let left = self.left[first_row * width..][..ROWS * width].as_ptr();
        let sums = sums[..(ROWS - 1) * stride + STRIP].as_mut_ptr();
        assert!(self.depth <= width && VECTORS * S::LANES <= STRIP && scales.len() == scale_count);
        for column in (0..STRIP).step_by(VECTORS * S::LANES) {
            let mut block = [[simd.splat(0.0); VECTORS]; ROWS];
            // SAFETY: the slices above cover `ROWS` rows, and the columns stay within a strip.
            unsafe {
                let mut factors = [0.0; STRIP];
                for depth in 0..self.depth {
                    let line = lines.as_ptr().add(depth * line_length);
                    if KIND != FLOATS {
                        simd.prefetch(line.wrapping_offset(self.ahead).cast());
                    }
                    if matches!(KIND, KEY_BYTES | VALUE_BYTES) && depth % STRIP == 0 {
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
                            HALVES => simd.load_f16(line.add(at).cast()),
                            KEY_BYTES => simd.mul(
                                simd.load_signed_bytes(line.cast::<i8>().add(at)),
                                simd.load(factors.as_ptr().add(at)),
                            ),
                            VALUE_BYTES => simd.mul(
                                simd.load_signed_bytes(line.cast::<i8>().add(at)),
                                simd.splat(factors[depth % STRIP]),
                            ),
                            _ => simd.load(line.cast::<f32>().add(at)),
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
                        match self.keep {
                            Some(keep) => simd.store(at, simd.mul_add(simd.load(at), simd.splat(keep), sum)),
                            None => simd.store(at, sum),
                        }
                    }
                }
            }
        }
        ROWS
    }
}
