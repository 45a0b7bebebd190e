//! Attention over a KV cache, a block of positions at a time, with a running softmax.
//!
//! A block holds one head's keys and then its values, both as *strips* of 32 columns. Keys are transposed
//! (a column is a position) and values are not, so scores and outputs are the same multiplication: broadcast
//! floats times a strip, with no sum across lanes. Every query row that shares the head reads a block once.
//!
//! Where the values are the start of the keys, a block has only the keys, and is transposed again as it is read.

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::elementwise::exp;
use super::strips::{FLOATS, HALVES, KEY_BYTES, Product, STRIP, VALUE_BYTES};
use crate::simd::{MAX_LANES, Simd, eight_times};
use preheat_quant::q8_0_block;
use preheat_quant::{CacheType, CacheTypes};

/// Positions in a block.
pub const BLOCK: usize = 64;
/// The most query rows in one call.
pub const MAX_QUERIES: usize = 48;

/// The sizes of one head.
#[derive(Clone, Copy, Debug)]
pub struct Head {
    pub key_width: usize,
    pub value_width: usize,
    pub values_in_keys: bool,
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
        let value_strips = if self.values_in_keys { 0 } else { self.value_width.div_ceil(STRIP) };
        BLOCK / STRIP * self.key_strip_length() + value_strips * self.value_strip_length()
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
    pub cache: &'a [f16],
    /// Where in that the head's block for a position starts.
    pub block_at: &'a dyn Fn(usize) -> usize,
    /// Positions to read. It starts at a block.
    pub positions: std::ops::Range<usize>,
    /// Rows of `key_width`, already scaled.
    pub queries: &'a [f32],
    /// Each row sees only the positions below its end.
    pub ends: &'a [usize],
    /// And only so many of those.
    pub window: usize,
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

    let mut transposed = None;

    for start in work.positions.clone().step_by(BLOCK) {
        let [at, next] = [start, (start + BLOCK).min(work.positions.end - 1)].map(work.block_at);
        let block = &work.cache[at..][..head.block_length()];
        let (keys, values) = block.split_at(BLOCK / STRIP * head.key_strip_length());
        let length = BLOCK.min(work.positions.end - start);
        let ahead = next as isize - at as isize;

        for (index, strip) in
            keys.chunks_exact(head.key_strip_length()).enumerate().take(length.div_ceil(STRIP))
        {
            let sums = &mut scores.as_flattened_mut()[index * STRIP..];
            let (left, depth) = (work.queries, head.key_width);
            let product = Product { rows, left, left_width: depth, strip, depth, ahead, keep: None };
            match head.types.keys {
                CacheType::F16 => product.add_to::<S, HALVES>(simd, sums, BLOCK),
                CacheType::Q8_0 => product.add_to::<S, KEY_BYTES>(simd, sums, BLOCK),
            }
        }
        for (row, output) in outputs.chunks_exact_mut(value_width).enumerate().take(rows) {
            let seen = work.ends[row].saturating_sub(start).min(length);
            let passed = work.ends[row].saturating_sub(work.window).saturating_sub(start).min(BLOCK);
            scores[row][seen..].fill(f32::NEG_INFINITY);
            scores[row][..passed].fill(f32::NEG_INFINITY);
            weigh(simd, &mut scores[row], &mut softmaxes[row], output);
        }
        for first in (0..head.value_width).step_by(STRIP).filter(|_| head.values_in_keys) {
            let lines = transposed.get_or_insert([[0.0; STRIP]; BLOCK]);
            values_from_keys(simd, head, keys, first, lines);
            let (left, strip) = (scores.as_flattened(), bytemuck::cast_slice(lines));
            let product =
                Product { rows, left, left_width: BLOCK, strip, depth: length, ahead, keep: Some(1.0) };
            product.add_to::<S, FLOATS>(simd, &mut outputs[first..], value_width);
        }
        for (index, strip) in values.chunks_exact(head.value_strip_length()).enumerate() {
            let (left, sums) = (scores.as_flattened(), &mut outputs[index * STRIP..]);
            let product =
                Product { rows, left, left_width: BLOCK, strip, depth: length, ahead, keep: Some(1.0) };
            match head.types.values {
                CacheType::F16 => product.add_to::<S, HALVES>(simd, sums, value_width),
                CacheType::Q8_0 => product.add_to::<S, VALUE_BYTES>(simd, sums, value_width),
            }
        }
    }
}

/// Turns scores into weights, and rescales what came before if there is a new largest score.
#[inline(always)]
pub(super) fn weigh<S: Simd>(simd: S, scores: &mut [f32; BLOCK], softmax: &mut Softmax, output: &mut [f32]) {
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

/// Turns 32 lines of a block's keys from `first` on into a strip of values.
#[inline(always)]
fn values_from_keys<S: Simd>(
    simd: S,
    head: Head,
    keys: &[f16],
    first: usize,
    out: &mut [[f32; STRIP]; BLOCK],
) {
    let (narrow, is_q8) = (simd.narrow(), head.types.keys == CacheType::Q8_0);
    for (strip, out) in keys.chunks_exact(head.key_strip_length()).zip(out.chunks_exact_mut(STRIP)) {
        for (position, column) in
            (0..STRIP).step_by(8).flat_map(|at| [0, 8, 16, 24].map(|column| (at, column)))
        {
            let mut square = [narrow.splat_int(0); MAX_LANES];
            // SAFETY: a strip has `key_width` lines and then their scales, and `out` has 32 rows.
            unsafe {
                eight_times!(|index| {
                    let at = (first + column + index).min(head.key_width - 1) * STRIP + position;
                    square[index] = narrow.bits(match is_q8 {
                        false => narrow.load_f16(strip.as_ptr().add(at).cast()),
                        true => narrow.mul(
                            narrow.load_signed_bytes(strip.as_ptr().cast::<i8>().add(at)),
                            narrow.load_f16(
                                strip.as_ptr().add(STRIP / 2 * head.key_width + first + position).cast(),
                            ),
                        ),
                    });
                });
                narrow.transpose(&mut square);
                eight_times!(|index| {
                    narrow.store_ints(out[position + index].as_mut_ptr().add(column).cast(), square[index]);
                });
            }
        }
    }
}
