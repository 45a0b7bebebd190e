//! Attention over a KV cache, a block of positions at a time, with a running softmax.
//!
//! A block holds one head's keys and then its values, both as *strips* of 32 columns. Keys are transposed
//! (a column is a position) and values are not, so scores and outputs are the same multiplication: broadcast
//! floats times a strip, with no sum across lanes. Every query row that shares the head reads a block once.
//!
//! A strip is lines of 32 f16 values. For q8_0 it is lines of 32 bytes, and then f16 scales: of keys a line of
//! them for each 32 lines, and of values one for each line.

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::super::simd::Simd;
use super::elementwise::exp;
use crate::quant::q8_0_block;
use crate::settings::{CacheType, CacheTypes};

/// Positions in a block.
pub const BLOCK: usize = 64;
const STRIP: usize = 32;
/// The most query rows in one call.
pub const MAX_QUERIES: usize = 48;

/// The sizes of one head.
#[derive(Clone, Copy, Debug)]
pub struct Head {
    pub key_width: usize,
    pub value_width: usize,
    pub types: CacheTypes,
}

impl Head {
    /// The width of an output row, which is whole strips.
    pub fn padded_value_width(self) -> usize {
        self.value_width.next_multiple_of(STRIP)
    }

    /// These three are in units of an f16.
    fn key_strip_length(self) -> usize {
        match self.types.keys {
            CacheType::F16 => STRIP * self.key_width,
            CacheType::Q8_0 => STRIP / 2 * self.key_width + self.key_width.next_multiple_of(STRIP),
        }
    }

    fn value_strip_length(self) -> usize {
        BLOCK * self.types.values.bytes_for(STRIP) / size_of::<f16>()
    }

    pub fn block_length(self) -> usize {
        BLOCK / STRIP * self.key_strip_length() + self.value_width.div_ceil(STRIP) * self.value_strip_length()
    }

    /// Writes the key and the value of one position into its block.
    pub fn store(self, block: &mut [f16], position: usize, key: &[f32], value: &[f32]) {
        let (keys, values) = block.split_at_mut(BLOCK / STRIP * self.key_strip_length());
        let (at, column) = (position % BLOCK, position % STRIP);
        let keys = &mut keys[at / STRIP * self.key_strip_length()..][..self.key_strip_length()];
        for (first, floats) in (0..).step_by(STRIP).zip(key.chunks(STRIP)) {
            fn scatter<T: Copy>(cells: &mut [T], values: &[T]) {
                values.iter().zip(cells.iter_mut().step_by(STRIP)).for_each(|(&value, cell)| *cell = value);
            }
            if self.types.keys == CacheType::F16 {
                let halves = &mut [f16::ZERO; STRIP][..floats.len()];
                halves.convert_from_f32_slice(floats);
                scatter(&mut keys[first * STRIP + column..], halves);
            } else {
                let ((codes, scales), (scale, bytes)) =
                    (keys.split_at_mut(STRIP / 2 * self.key_width), q8_0_block(floats));
                scales[first + column] = scale;
                scatter(
                    &mut bytemuck::cast_slice_mut(codes)[first * STRIP + column..],
                    &bytes[..floats.len()],
                );
            }
        }
        for (strip, floats) in values.chunks_exact_mut(self.value_strip_length()).zip(value.chunks(STRIP)) {
            if self.types.values == CacheType::F16 {
                strip[at * STRIP..][..floats.len()].convert_from_f32_slice(floats);
            } else {
                let (codes, scales) = strip.split_at_mut(STRIP / 2 * BLOCK);
                (scales[at], bytemuck::cast_slice_mut::<_, [i8; STRIP]>(codes)[at]) = q8_0_block(floats);
            }
        }
    }
}

/// Where a row's running softmax stands.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Softmax {
    pub largest: f32,
    /// Of `exp(score - largest)`. The row's output is yet to be divided by it.
    pub sum: f32,
}

impl Softmax {
    pub const EMPTY: Self = Self { largest: f32::MIN, sum: 0.0 };
}

/// Query rows that share a head, and the part of the cache that they read.
pub struct Attention<'a> {
    pub head: Head,
    /// The head's block for positions from `n * BLOCK` starts at `n * block_stride`.
    pub cache: &'a [f16],
    pub block_stride: usize,
    /// Positions to read. It starts at a block.
    pub positions: std::ops::Range<usize>,
    /// Rows of `key_width`, already scaled.
    pub queries: &'a [f32],
    /// Each row sees only the positions below its end.
    pub ends: &'a [usize],
}

/// Writes each row's undivided output, `padded_value_width` wide, and its softmax.
#[inline(always)]
pub fn attend<S: Simd>(simd: S, work: &Attention, outputs: &mut [f32], softmaxes: &mut [Softmax]) {
    let (head, rows) = (work.head, work.ends.len());
    let value_width = head.padded_value_width();
    let mut storage = [const { std::mem::MaybeUninit::<[f32; BLOCK]>::uninit() }; MAX_QUERIES];
    outputs[..rows * value_width].fill(0.0);
    softmaxes[..rows].fill(Softmax::EMPTY);
    for scores in &mut storage[..rows] {
        scores.write([0.0; BLOCK]);
    }
    // SAFETY: these rows were just written.
    let scores = unsafe { storage[..rows].assume_init_mut() };

    for start in work.positions.clone().step_by(BLOCK) {
        let block = &work.cache[start / BLOCK * work.block_stride..][..head.block_length()];
        let (keys, values) = block.split_at(BLOCK / STRIP * head.key_strip_length());
        let length = BLOCK.min(work.positions.end - start);
        let ahead = work.block_stride;

        for (index, strip) in
            keys.chunks_exact(head.key_strip_length()).enumerate().take(length.div_ceil(STRIP))
        {
            let sums = &mut scores.as_flattened_mut()[index * STRIP..];
            let (left, depth) = (work.queries, head.key_width);
            let product = Product { rows, left, left_width: depth, strip, depth, ahead };
            match head.types.keys {
                CacheType::F16 => product.add_to::<S, false, false>(simd, sums, BLOCK),
                CacheType::Q8_0 => product.add_to::<S, false, true>(simd, sums, BLOCK),
            }
        }
        for (row, output) in outputs.chunks_exact_mut(value_width).enumerate().take(rows) {
            let seen = work.ends[row].saturating_sub(start).min(length);
            scores[row][seen..].fill(f32::NEG_INFINITY);
            weigh(simd, &mut scores[row], &mut softmaxes[row], output);
        }
        for (index, strip) in values.chunks_exact(head.value_strip_length()).enumerate() {
            let (left, sums) = (scores.as_flattened(), &mut outputs[index * STRIP..]);
            let product = Product { rows, left, left_width: BLOCK, strip, depth: length, ahead };
            match head.types.values {
                CacheType::F16 => product.add_to::<S, true, false>(simd, sums, value_width),
                CacheType::Q8_0 => product.add_to::<S, true, true>(simd, sums, value_width),
            }
        }
    }
}

/// Turns scores into weights, and rescales what came before if there is a new largest score.
#[inline(always)]
fn weigh<S: Simd>(simd: S, scores: &mut [f32; BLOCK], softmax: &mut Softmax, output: &mut [f32]) {
    let mut largest = simd.splat(softmax.largest);
    for vector in scores.chunks_exact(S::LANES) {
        // SAFETY: the chunk is one vector.
        largest = simd.max(largest, unsafe { simd.load(vector.as_ptr()) });
    }
    let largest = simd.largest(largest);
    if largest > softmax.largest {
        let factor = simd.largest(exp(simd, simd.splat(softmax.largest - largest)));
        output.iter_mut().for_each(|value| *value *= factor);
        *softmax = Softmax { largest, sum: softmax.sum * factor };
    }
    let mut sum = simd.splat(0.0);
    for vector in scores.chunks_exact_mut(S::LANES) {
        // SAFETY: the chunk is one vector.
        unsafe {
            let weights = exp(simd, simd.sub(simd.load(vector.as_ptr()), simd.splat(largest)));
            simd.store(vector.as_mut_ptr(), weights);
            sum = simd.add(sum, weights);
        }
    }
    softmax.sum += simd.sum(sum);
}

/// `rows` rows of floats times a strip.
struct Product<'a> {
    rows: usize,
    left: &'a [f32],
    /// Also the lines that the strip has room for.
    left_width: usize,
    strip: &'a [f16],
    /// The lines to multiply.
    depth: usize,
    /// How many values on the same strip of the next block lies.
    ahead: usize,
}

impl Product<'_> {
    /// For `VALUES` it adds the product to rows of `sums` that lie `stride` apart, and for keys it replaces them.
    #[inline(always)]
    fn add_to<S: Simd, const VALUES: bool, const Q8: bool>(&self, simd: S, sums: &mut [f32], stride: usize) {
        let mut row = 0;
        while row < self.rows {
            let sums = &mut sums[row * stride..];
            // As many sums as there are registers for, and at least enough to hide the latency of one.
            row += match (self.rows - row, S::LANES) {
                (6 | 7 | 9.., _) => self.block::<S, VALUES, Q8, 6, 2>(simd, row, sums, stride),
                (4.., _) => self.block::<S, VALUES, Q8, 4, 2>(simd, row, sums, stride),
                (2.., 8) => self.block::<S, VALUES, Q8, 2, 4>(simd, row, sums, stride),
                (2.., _) => self.block::<S, VALUES, Q8, 2, 2>(simd, row, sums, stride),
                _ => self.block::<S, VALUES, Q8, 1, 2>(simd, row, sums, stride),
            };
        }
    }

    /// Does `ROWS` rows, `VECTORS` vectors of columns at a time, and returns `ROWS`.
    #[inline(always)]
    fn block<S: Simd, const VALUES: bool, const Q8: bool, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        first_row: usize,
        sums: &mut [f32],
        stride: usize,
    ) -> usize {
        let (width, line_length) = (self.left_width, if Q8 { STRIP / 2 } else { STRIP });
        let (lines, scales) = self.strip.split_at(width * line_length);
        let left = self.left[first_row * width..][..ROWS * width].as_ptr();
        let sums = sums[..(ROWS - 1) * stride + STRIP].as_mut_ptr();
        let scale_count = if !Q8 {
            0
        } else if VALUES {
            width
        } else {
            width.next_multiple_of(STRIP)
        };
        assert!(self.depth <= width && VECTORS * S::LANES <= STRIP && scales.len() == scale_count);
        for column in (0..STRIP).step_by(VECTORS * S::LANES) {
            let mut block = [[simd.splat(0.0); VECTORS]; ROWS];
            // SAFETY: the slices above cover `ROWS` rows, and the columns stay within a strip.
            unsafe {
                let mut factors = [0.0; STRIP];
                for depth in 0..self.depth {
                    let line = lines.as_ptr().add(depth * line_length);
                    simd.prefetch(line.wrapping_add(self.ahead).cast());
                    if Q8 && depth % STRIP == 0 {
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
                        *right = match (Q8, VALUES) {
                            (false, _) => simd.load_f16(line.add(at).cast()),
                            (true, false) => simd.mul(
                                simd.load_signed_bytes(line.cast::<i8>().add(at)),
                                simd.load(factors.as_ptr().add(at)),
                            ),
                            (true, true) => simd.mul(
                                simd.load_signed_bytes(line.cast::<i8>().add(at)),
                                simd.splat(factors[depth % STRIP]),
                            ),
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
                        simd.store(at, if VALUES { simd.add(sum, simd.load(at)) } else { sum });
                    }
                }
            }
        }
        ROWS
    }
}
