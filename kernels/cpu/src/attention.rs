//! Attention over a KV cache, a block of positions at a time, with an online softmax.
//!
//! A block holds one KV head's keys and then its values, both as [strips](crate::strips) of 32 columns. Keys are
//! transposed, so that a column is a position, and values are not. Scores and outputs then come from the same
//! multiplication. A block is read once for all the queries that share the head.
//!
//! In latent attention (MLA), the values are the start of the keys. A block then has only the keys, and they are
//! transposed back into values as they are read.

mod hadamard;

use half::f16;
use preheat_quant::{CacheType, CacheTypes};

use crate::elementwise::exp;
use crate::simd::{MAX_LANES, Simd, compiled, eight_times};
use crate::strips::{Product, STRIP, load_keys, with_constant};

/// The number of positions in a block.
pub const BLOCK: usize = 64;
/// The most query rows in one call.
pub const MAX_QUERIES: usize = 48;

/// The shape of one KV head.
#[derive(Clone, Copy, Debug)]
pub struct Head {
    /// The number of values in a key, and in a query.
    pub key_width: usize,
    /// The number of values in a value vector.
    pub value_width: usize,
    /// Whether a value is the start of its key, and so is not stored.
    pub values_in_keys: bool,
    /// How keys and values are stored.
    pub types: CacheTypes,
}

impl Head {
    /// The width of an output row, which is rounded up to whole strips.
    pub fn padded_value_width(self) -> usize {
        self.value_width.next_multiple_of(STRIP)
    }

    /// The size of a strip of keys, in f16 units.
    pub fn key_strip_length(self) -> usize {
        let scales = if self.types.keys.is_quantized() { self.key_width.next_multiple_of(STRIP) } else { 0 };
        self.types.keys.code_bytes(STRIP * self.key_width) / size_of::<f16>() + scales
    }

    /// The size of a strip of values, in f16 units.
    fn value_strip_length(self) -> usize {
        BLOCK * self.types.values.bytes_for(STRIP) / size_of::<f16>()
    }

    /// The size of a block, in f16 units.
    pub fn block_length(self) -> usize {
        let value_strips = if self.values_in_keys { 0 } else { self.value_width.div_ceil(STRIP) };
        BLOCK / STRIP * self.key_strip_length() + value_strips * self.value_strip_length()
    }

    /// Writes the key and the value of one position into its block.
    pub fn store(self, block: &mut [f16], position: usize, key: &[f32], value: &[f32]) {
        let (keys, values) = block.split_at_mut(BLOCK / STRIP * self.key_strip_length());
        let at = position % BLOCK;
        let keys = &mut keys[at / STRIP * self.key_strip_length()..][..self.key_strip_length()];
        let column = position % STRIP;
        self.transform_entry(key, value, |key, value| {
            for (first, floats) in (0..).step_by(STRIP).zip(key.chunks(STRIP)) {
                let place = [first * STRIP + column, STRIP, first + column];
                store_group(self.types.keys, keys, self.key_width, place, floats);
            }
            for (strip, floats) in values.chunks_exact_mut(self.value_strip_length()).zip(value.chunks(STRIP))
            {
                store_group(self.types.values, strip, BLOCK, [at * STRIP, 1, at], floats);
            }
        });
    }
}

/// Writes up to 32 values into a strip of so many rows. Their place is the index of the first code, the step to the
/// next, and the index of their scale.
#[inline(always)]
fn store_group(
    kind: CacheType,
    strip: &mut [f16],
    rows: usize,
    [first, step, scale_at]: [usize; 3],
    floats: &[f32],
) {
    let (all_codes, scales) = strip.split_at_mut(kind.code_bytes(rows * STRIP) / size_of::<f16>());
    let (scale, codes) = kind.encode(floats);
    kind.write_codes(bytemuck::cast_slice_mut(all_codes), first, step, &codes[..floats.len()]);
    if kind.is_quantized() {
        scales[scale_at] = scale;
    }
}

/// The state of one query's online softmax.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Softmax {
    /// The largest score so far.
    pub largest: f32,
    /// The sum of `exp(score - largest)` over the scores so far. The query's output is yet to be divided by it.
    pub sum: f32,
}

impl Softmax {
    /// The state before any score.
    pub const EMPTY: Self = Self { largest: f32::MIN, sum: 0.0 };
}

/// Queries that share a KV head, and the part of the cache that they read.
pub struct Attention<'a> {
    /// The shape of the head.
    pub head: Head,
    /// Gives the block that has a position.
    pub block_at: &'a dyn Fn(usize) -> &'a [f16],
    /// The positions to read. The first is a multiple of [`BLOCK`].
    pub positions: std::ops::Range<usize>,
    /// The queries, as rows of `key_width` values that are already scaled.
    pub queries: &'a [f32],
    /// The causal mask: each query attends only to the positions below its end.
    pub ends: &'a [usize],
    /// Which positions before its end each query attends to.
    pub window: crate::Window,
}

pub(crate) fn attend<S: Simd>(simd: S, work: &Attention, outputs: &mut [f32], softmaxes: &mut [Softmax]) {
    work.head.transform_attention(work.queries, outputs, &mut |queries, outputs| {
        let softmaxes = &mut *softmaxes;
        compiled!(simd, attend_blocks(simd, work, queries, outputs, softmaxes));
    });
}

#[inline(always)]
fn attend_blocks<S: Simd>(
    simd: S,
    work: &Attention,
    queries: &[f32],
    outputs: &mut [f32],
    softmaxes: &mut [Softmax],
) {
    let head = work.head;
    let rows = work.ends.len();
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
        let block = &(work.block_at)(start)[..head.block_length()];
        let next = (work.block_at)((start + BLOCK).min(work.positions.end - 1));
        let (keys, values) = block.split_at(BLOCK / STRIP * head.key_strip_length());
        let length = BLOCK.min(work.positions.end - start);
        let prefetch_offset = next.as_ptr().addr().wrapping_sub(block.as_ptr().addr()) as isize / 2;

        for (index, strip) in
            keys.chunks_exact(head.key_strip_length()).enumerate().take(length.div_ceil(STRIP))
        {
            let sums = &mut scores.as_flattened_mut()[index * STRIP..];
            let left = queries;
            let depth = head.key_width;
            let product =
                Product { rows, left, left_width: depth, strip, depth, prefetch_offset, beta: None };
            product.add_stored_to::<S, true>(simd, head.types.keys, sums, BLOCK);
        }
        for (row, output) in outputs.chunks_exact_mut(value_width).enumerate().take(rows) {
            let mask_from = work.ends[row].saturating_sub(start).min(length);
            let mask_until = work.window.start(work.ends[row]).saturating_sub(start).min(BLOCK);
            scores[row][mask_from..].fill(f32::NEG_INFINITY);
            scores[row][..mask_until].fill(f32::NEG_INFINITY);
            update_softmax(simd, &mut scores[row], &mut softmaxes[row], output);
        }
        let left = scores.as_flattened();
        if head.values_in_keys {
            for first in (0..head.value_width).step_by(STRIP) {
                let strip = transposed.get_or_insert([[0.0; STRIP]; BLOCK]);
                let kind = head.types.keys;
                with_constant!(kind, values_from_keys(simd, head, kind, keys, first, strip));
                let strip = bytemuck::cast_slice(strip);
                let product = Product {
                    rows,
                    left,
                    left_width: BLOCK,
                    strip,
                    depth: length,
                    prefetch_offset,
                    beta: Some(1.0),
                };
                product.add_floats_to(simd, &mut outputs[first..], value_width);
            }
        }
        for (index, strip) in values.chunks_exact(head.value_strip_length()).enumerate() {
            let sums = &mut outputs[index * STRIP..];
            let product = Product {
                rows,
                left,
                left_width: BLOCK,
                strip,
                depth: length,
                prefetch_offset,
                beta: Some(1.0),
            };
            product.add_stored_to::<S, false>(simd, head.types.values, sums, value_width);
        }
    }
}

/// Replaces a block's scores with their exponentials, and adds those to the softmax. If there is a new largest score,
/// the sum and the output so far are rescaled first.
#[inline(always)]
pub(crate) fn update_softmax<S: Simd>(
    simd: S,
    scores: &mut [f32; BLOCK],
    softmax: &mut Softmax,
    output: &mut [f32],
) {
    let mut largest = simd.splat(softmax.largest);
    for vector in scores.chunks_exact(S::LANES) {
        // SAFETY: the chunk is one vector.
        largest = simd.max(largest, unsafe { simd.load(vector.as_ptr()) });
    }
    let largest = simd.reduce_max(largest);
    if largest > softmax.largest {
        let factor = simd.reduce_max(exp(simd, simd.splat(softmax.largest - largest)));
        for value in output {
            *value *= factor;
        }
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
    softmax.sum += simd.reduce_sum(sum);
}

/// Transposes the 32 dimensions from `first` on of a block's keys into a strip of values.
#[inline(always)]
fn values_from_keys<S: Simd>(
    simd: S,
    head: Head,
    kind: CacheType,
    keys: &[f16],
    first: usize,
    out: &mut [[f32; STRIP]; BLOCK],
) {
    let narrow = simd.narrow();
    for (strip, out) in keys.chunks_exact(head.key_strip_length()).zip(out.chunks_exact_mut(STRIP)) {
        // The strip is transposed in sixteen squares of 8 x 8.
        for square_index in 0..16 {
            let position = square_index / 4 * 8;
            let column = square_index % 4 * 8;
            let mut square = [narrow.splat_int(0); MAX_LANES];
            // SAFETY: a strip has `key_width` rows and then their scales, and `out` has 32 rows.
            unsafe {
                eight_times!(|index| {
                    let row = (first + column + index).min(head.key_width - 1);
                    square[index] =
                        narrow.to_bits(load_keys(narrow, kind, (strip, head.key_width), row, position));
                });
                narrow.transpose(&mut square);
                eight_times!(|index| {
                    narrow.store_ints(out[position + index].as_mut_ptr().add(column).cast(), square[index]);
                });
            }
        }
    }
}
