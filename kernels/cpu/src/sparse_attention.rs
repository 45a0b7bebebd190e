//! Kernels over the lines of a cache, which may lie anywhere: attention, and the scores of blocks.
//!
//! Each first gathers its lines into strips of floats, so that the multiplications are those of dense attention.
//! A key or a value is padded to whole strips, and is f16 values or q8_0 blocks.

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::attention::{BLOCK, Head, MAX_QUERIES, Softmax, weigh};
use super::strips::{FLOATS, Product, STRIP};
use crate::simd::{Eight, MAX_LANES, Simd, eight_times};
use preheat_quant::CacheType;
use preheat_quant::q8_0_block;

/// In units of an f16, as are all lengths here.
fn stored_length(width: usize, kind: CacheType) -> usize {
    kind.bytes_for(width.next_multiple_of(STRIP)) / size_of::<f16>()
}

impl Head {
    fn value_start(self) -> usize {
        if self.values_in_keys { 0 } else { stored_length(self.key_width, self.types.keys) }
    }

    pub fn line_length(self) -> usize {
        let values = if self.values_in_keys { 0 } else { stored_length(self.value_width, self.types.values) };
        stored_length(self.key_width, self.types.keys) + values
    }

    pub fn store_line(self, line: &mut [f16], key: &[f32], value: &[f32]) {
        let (keys, values) = line.split_at_mut(stored_length(self.key_width, self.types.keys));
        for (cells, floats, kind) in [(keys, key, self.types.keys), (values, value, self.types.values)] {
            for (cells, floats) in
                cells.chunks_exact_mut(stored_length(STRIP, kind)).zip(floats.chunks(STRIP))
            {
                if kind == CacheType::F16 {
                    cells[..floats.len()].convert_from_f32_slice(floats);
                } else {
                    let (scale, codes) = q8_0_block(floats);
                    cells[0] = scale;
                    bytemuck::cast_slice_mut(&mut cells[1..]).copy_from_slice(&codes);
                }
            }
        }
    }
}

/// The floats that [`attend`] and [`score`] need to work in.
pub fn workspace_floats(key_width: usize) -> usize {
    (key_width.next_multiple_of(STRIP) + BLOCK) * STRIP + MAX_QUERIES * BLOCK
}

/// # Safety
/// `stored` must reach past `column`, which is a multiple of 8.
#[inline(always)]
unsafe fn load_eight<S: Simd>(simd: S, stored: &[f16], kind: CacheType, column: usize) -> Eight<S> {
    let narrow = simd.narrow();
    // SAFETY: what is stored is whole strips.
    unsafe {
        if kind == CacheType::F16 {
            return narrow.load_f16(stored.as_ptr().add(column).cast());
        }
        let block = stored.as_ptr().add(column / STRIP * (1 + STRIP / 2));
        let codes = narrow.load_signed_bytes(block.add(1).cast::<i8>().add(column % STRIP));
        narrow.mul(codes, narrow.splat((*block).to_f32()))
    }
}

/// Makes a strip whose columns are the keys of 32 lines, and returns it.
#[inline(always)]
fn gather_keys<'a, S: Simd>(simd: S, head: Head, lines: &[&[f16]], strip: &'a mut [f32]) -> &'a [f16] {
    let (narrow, width) = (simd.narrow(), head.key_width);
    assert!(lines.len() == STRIP && strip.len() >= width.next_multiple_of(8) * STRIP);
    assert!(lines.iter().all(|line| line.len() == head.line_length()));
    for (first, lines) in (0..).step_by(8).zip(lines.as_chunks::<8>().0) {
        for column in (0..width).step_by(8) {
            let mut square = [narrow.splat_int(0); MAX_LANES];
            // SAFETY: the lengths were just checked.
            unsafe {
                eight_times!(|index| {
                    square[index] = narrow.bits(load_eight(simd, lines[index], head.types.keys, column));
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

/// Query rows of one token that share a head, and the lines that they read.
pub struct SparseAttention<'a> {
    pub head: Head,
    pub line_at: &'a dyn Fn(usize) -> &'a [f16],
    pub lines: std::ops::Range<usize>,
    /// Rows of `key_width`. For attention, they are already scaled.
    pub queries: &'a [f32],
}

impl<'a> SparseAttention<'a> {
    /// So many lines from `start` on. The last stands in for those beyond the end.
    #[inline(always)]
    fn lines_from<const COUNT: usize>(&self, start: usize) -> [&'a [f16]; COUNT] {
        std::array::from_fn(|index| (self.line_at)((start + index).min(self.lines.end - 1)))
    }
}

/// Writes each row's undivided output, `padded_value_width` wide, and its softmax.
#[inline(always)]
pub fn attend<S: Simd>(
    simd: S,
    work: &SparseAttention,
    outputs: &mut [f32],
    softmaxes: &mut [Softmax],
    workspace: &mut [f32],
) {
    let (head, narrow) = (work.head, simd.narrow());
    let (rows, depth, value_width) =
        (work.queries.len() / head.key_width, head.key_width, head.padded_value_width());
    let (scores, rest) = workspace.split_at_mut(MAX_QUERIES * BLOCK);
    let (values, keys) = rest.split_at_mut(BLOCK * STRIP);
    let value_kind = if head.values_in_keys { head.types.keys } else { head.types.values };
    outputs[..rows * value_width].fill(0.0);
    softmaxes[..rows].fill(Softmax::EMPTY);

    for start in work.lines.clone().step_by(BLOCK) {
        let (lines, length) = (work.lines_from::<BLOCK>(start), BLOCK.min(work.lines.end - start));
        for first in (0..length).step_by(STRIP) {
            let strip = gather_keys(simd, head, &lines[first..][..STRIP], keys);
            let product =
                Product { rows, left: work.queries, left_width: depth, strip, depth, ahead: 0, keep: None };
            product.add_to::<S, FLOATS>(simd, &mut scores[first..], BLOCK);
        }
        for (row, output) in outputs.chunks_exact_mut(value_width).enumerate().take(rows) {
            let scores = &mut scores.as_chunks_mut::<BLOCK>().0[row];
            scores[length..].fill(f32::NEG_INFINITY);
            weigh(simd, scores, &mut softmaxes[row], output);
        }
        for first in (0..value_width).step_by(STRIP) {
            for (cells, line) in values.chunks_exact_mut(STRIP).zip(&lines[..length]) {
                let stored = &line[head.value_start()..];
                for (column, cells) in (first..).step_by(8).zip(cells.chunks_exact_mut(8)) {
                    // SAFETY: `gather_keys` has checked the line's length, and the chunk is one vector.
                    unsafe { narrow.store(cells.as_mut_ptr(), load_eight(simd, stored, value_kind, column)) };
                }
            }
            let (left, strip) = (&*scores, bytemuck::cast_slice(values));
            let product =
                Product { rows, left, left_width: BLOCK, strip, depth: length, ahead: 0, keep: Some(1.0) };
            product.add_to::<S, FLOATS>(simd, &mut outputs[first..], value_width);
        }
    }
}

/// The scores of up to 32 lines for each token, whose heads are the next rows of the queries.
#[inline(always)]
pub fn score<S: Simd>(
    simd: S,
    work: &SparseAttention,
    weights: Option<&[f32]>,
    scores: &mut [[f32; STRIP]],
    workspace: &mut [f32],
) {
    let (depth, (products, keys)) = (work.head.key_width, workspace.split_at_mut(MAX_QUERIES * STRIP));
    let heads = work.queries.len() / depth / scores.len();
    let strip = gather_keys(simd, work.head, &work.lines_from::<STRIP>(work.lines.start), keys);
    scores.fill([0.0; STRIP]);
    for (first, left) in (0..).step_by(MAX_QUERIES).zip(work.queries.chunks(MAX_QUERIES * depth)) {
        let rows = left.len() / depth;
        let product = Product { rows, left, left_width: depth, strip, depth, ahead: 0, keep: None };
        product.add_to::<S, FLOATS>(simd, products, STRIP);
        for (row, products) in (first..first + rows).zip(products.as_chunks::<STRIP>().0) {
            let weight = weights.map_or(1.0, |weights| weights[row]);
            for (score, &product) in scores[row / heads].iter_mut().zip(products) {
                *score += weight * if product < 0.0 { 0.0 } else { product };
            }
        }
    }
}
