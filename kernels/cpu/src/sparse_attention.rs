//! Sparse attention, and the indexer's scores that select its positions.
//!
//! The cache keeps each position's key and value together as one *entry*, so that any set of positions can be read. Both
//! are padded to a multiple of 32 values, and any scale precedes its 32 codes. Each kernel first gathers its entries
//! into [strips](crate::strips) of floats, and then multiplies as dense attention does.

use half::f16;
use preheat_quant::CacheType;

use crate::attention::{BLOCK, Head, MAX_QUERIES, Softmax, update_softmax};
use crate::simd::{MAX_LANES, NarrowFloats, NarrowSimd, Simd, compiled, eight_times};
use crate::strips::{Product, STRIP, load_codes, with_constant};

/// The size of a stored key or value of this width, in f16 units.
fn stored_length(width: usize, kind: CacheType) -> usize {
    kind.bytes_for(width.next_multiple_of(STRIP)) / size_of::<f16>()
}

impl Head {
    /// Where the value starts within an entry, in f16 units.
    fn value_start(self) -> usize {
        if self.values_in_keys { 0 } else { stored_length(self.key_width, self.types.keys) }
    }

    /// The size of one position's key and value in a sparse cache, in f16 units.
    pub fn entry_length(self) -> usize {
        let values = if self.values_in_keys { 0 } else { stored_length(self.value_width, self.types.values) };
        stored_length(self.key_width, self.types.keys) + values
    }

    /// Writes one position's key and value into its entry of a sparse cache.
    pub fn store_entry(self, entry: &mut [f16], key: &[f32], value: &[f32]) {
        let (keys, values) = entry.split_at_mut(stored_length(self.key_width, self.types.keys));
        self.transform_entry(key, value, |key, value| {
            for (out, floats, kind) in [(keys, key, self.types.keys), (values, value, self.types.values)] {
                for (group, floats) in
                    out.chunks_exact_mut(stored_length(STRIP, kind)).zip(floats.chunks(STRIP))
                {
                    let (scale, codes) = kind.encode(floats);
                    let (scales, all_codes) = group.split_at_mut(kind.is_quantized().into());
                    scales.fill(scale);
                    kind.write_codes(bytemuck::cast_slice_mut(all_codes), 0, 1, &codes[..floats.len()]);
                }
            }
        });
    }
}

/// The number of floats in the workspace of sparse attention and of the indexer's scores.
pub fn workspace_floats(key_width: usize) -> usize {
    (key_width.next_multiple_of(STRIP) + BLOCK) * STRIP + MAX_QUERIES * BLOCK
}

/// Loads eight values of a stored key or value, from `column` on.
///
/// # Safety
/// `stored` must reach past `column`, which is a multiple of 8.
#[inline(always)]
unsafe fn load_eight<S: Simd>(simd: S, stored: &[f16], kind: CacheType, column: usize) -> NarrowFloats<S> {
    let narrow = simd.narrow();
    // SAFETY: keys and values are padded to a multiple of 32, so all eight are there, as is their scale.
    unsafe {
        if !kind.is_quantized() {
            return load_codes(narrow, kind, stored.as_ptr(), column);
        }
        let group = stored.as_ptr().add(column / STRIP * stored_length(STRIP, kind));
        narrow
            .mul(load_codes(narrow, kind, group.add(1), column % STRIP), narrow.splat_f16((*group).to_bits()))
    }
}

/// Makes a strip whose columns are the keys of 32 entries, and returns it.
fn gather_keys<'a, S: Simd>(simd: S, head: Head, entries: &[&[f16]], strip: &'a mut [f32]) -> &'a [f16] {
    let kind = head.types.keys;
    compiled!(simd, with_constant!(kind, transpose_keys(simd, head, kind, entries, strip)))
}

#[inline(always)]
fn transpose_keys<'a, S: Simd>(
    simd: S,
    head: Head,
    kind: CacheType,
    entries: &[&[f16]],
    strip: &'a mut [f32],
) -> &'a [f16] {
    let narrow = simd.narrow();
    let width = head.key_width;
    assert!(entries.len() == STRIP && strip.len() >= width.next_multiple_of(8) * STRIP);
    assert!(entries.iter().all(|entry| entry.len() == head.entry_length()));
    for (first, entries) in (0..).step_by(8).zip(entries.as_chunks::<8>().0) {
        for column in (0..width).step_by(8) {
            let mut square = [narrow.splat_int(0); MAX_LANES];
            // SAFETY: the lengths were just checked.
            unsafe {
                eight_times!(|index| {
                    square[index] = narrow.to_bits(load_eight(simd, entries[index], kind, column));
                });
                narrow.transpose(&mut square);
                eight_times!(|index| {
                    narrow.store_ints(
                        strip.as_mut_ptr().add((column + index) * STRIP + first).cast(),
                        square[index],
                    );
                });
            }
        }
    }
    bytemuck::cast_slice(&strip[..width * STRIP])
}

/// One token's queries that share a KV head, and the entries that they read.
pub struct SparseAttention<'a> {
    /// The shape of the head.
    pub head: Head,
    /// Maps each number in `entries` to an entry of the cache.
    pub entry_at: &'a dyn Fn(usize) -> &'a [f16],
    /// The numbers of the entries to read.
    pub entries: std::ops::Range<usize>,
    /// The queries, as rows of `key_width` values. For attention, they are already scaled.
    pub queries: &'a [f32],
}

impl<'a> SparseAttention<'a> {
    /// The `COUNT` entries from `start` on. If there are fewer, the last is repeated.
    fn entries_from<const COUNT: usize>(&self, start: usize) -> [&'a [f16]; COUNT] {
        std::array::from_fn(|index| (self.entry_at)((start + index).min(self.entries.end - 1)))
    }
}

pub(crate) fn attend<S: Simd>(
    simd: S,
    work: &SparseAttention,
    outputs: &mut [f32],
    softmaxes: &mut [Softmax],
    workspace: &mut [f32],
) {
    work.head.transform_attention(work.queries, outputs, &mut |queries, outputs| {
        let (softmaxes, workspace) = (&mut *softmaxes, &mut *workspace);
        compiled!(simd, attend_lines(simd, work, queries, outputs, softmaxes, workspace));
    });
}

#[inline(always)]
fn attend_lines<S: Simd>(
    simd: S,
    work: &SparseAttention,
    queries: &[f32],
    outputs: &mut [f32],
    softmaxes: &mut [Softmax],
    workspace: &mut [f32],
) {
    let narrow = simd.narrow();
    let head = work.head;
    let depth = head.key_width;
    let rows = queries.len() / depth;
    let value_width = head.padded_value_width();
    let (scores, rest) = workspace.split_at_mut(MAX_QUERIES * BLOCK);
    let (values, keys) = rest.split_at_mut(BLOCK * STRIP);
    let value_start = head.value_start();
    let value_kind = if head.values_in_keys { head.types.keys } else { head.types.values };
    outputs[..rows * value_width].fill(0.0);
    softmaxes[..rows].fill(Softmax::EMPTY);

    for start in work.entries.clone().step_by(BLOCK) {
        let entries = work.entries_from::<BLOCK>(start);
        let length = BLOCK.min(work.entries.end - start);
        for first in (0..length).step_by(STRIP) {
            let strip = gather_keys(simd, head, &entries[first..][..STRIP], keys);
            let product = Product {
                rows,
                left: queries,
                left_width: depth,
                strip,
                depth,
                prefetch_offset: 0,
                beta: None,
            };
            product.add_floats_to(simd, &mut scores[first..], BLOCK);
        }
        for (row, output) in outputs.chunks_exact_mut(value_width).enumerate().take(rows) {
            let scores = &mut scores.as_chunks_mut::<BLOCK>().0[row];
            scores[length..].fill(f32::NEG_INFINITY);
            update_softmax(simd, scores, &mut softmaxes[row], output);
        }
        for first in (0..value_width).step_by(STRIP) {
            with_constant!(
                value_kind,
                for (out, entry) in values.chunks_exact_mut(STRIP).zip(&entries[..length]) {
                    let stored = &entry[value_start..];
                    for (column, out) in (first..).step_by(8).zip(out.chunks_exact_mut(8)) {
                        // SAFETY: `gather_keys` has checked the entry's length, and the chunk is one vector.
                        unsafe {
                            narrow.store(out.as_mut_ptr(), load_eight(simd, stored, value_kind, column))
                        };
                    }
                }
            );
            let left = &*scores;
            let strip = bytemuck::cast_slice(values);
            let product = Product {
                rows,
                left,
                left_width: BLOCK,
                strip,
                depth: length,
                prefetch_offset: 0,
                beta: Some(1.0),
            };
            product.add_floats_to(simd, &mut outputs[first..], value_width);
        }
    }
}

pub(crate) fn indexer_scores<S: Simd>(
    simd: S,
    work: &SparseAttention,
    weights: Option<&[f32]>,
    scores: &mut [[f32; STRIP]],
    workspace: &mut [f32],
) {
    compiled!(simd, score_lines(simd, work, weights, scores, workspace));
}

#[inline(always)]
fn score_lines<S: Simd>(
    simd: S,
    work: &SparseAttention,
    weights: Option<&[f32]>,
    scores: &mut [[f32; STRIP]],
    workspace: &mut [f32],
) {
    let depth = work.head.key_width;
    let (products, keys) = workspace.split_at_mut(MAX_QUERIES * STRIP);
    let heads = work.queries.len() / depth / scores.len();
    let strip = gather_keys(simd, work.head, &work.entries_from::<STRIP>(work.entries.start), keys);
    scores.fill([0.0; STRIP]);
    for (first, left) in (0..).step_by(MAX_QUERIES).zip(work.queries.chunks(MAX_QUERIES * depth)) {
        let rows = left.len() / depth;
        let product = Product { rows, left, left_width: depth, strip, depth, prefetch_offset: 0, beta: None };
        product.add_floats_to(simd, products, STRIP);
        for (row, products) in (first..first + rows).zip(products.as_chunks::<STRIP>().0) {
            let weight = weights.map_or(1.0, |weights| weights[row]);
            for (score, &product) in scores[row / heads].iter_mut().zip(products) {
                *score += weight * if product < 0.0 { 0.0 } else { product };
            }
        }
    }
}
