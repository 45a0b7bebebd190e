//! Sparse attention over all threads: storing lines, picking blocks, and attending to them.

use half::f16;

use super::Cpu;
use super::attend::{Cut, Job, head_of};
use super::team::nth;
use crate::backend::{AttendPicked, LineShape, Lines, Pages, Pick, Pool, Rows, Unit};
use crate::ledger::Block;
use preheat_cpu::attention::{BLOCK, Head};
use preheat_cpu::sparse_attention::SparseAttention;
use preheat_cpu::strips::STRIP;

pub fn page_bytes(LineShape { shape, types, per_page }: LineShape) -> usize {
    per_page * shape.kv_heads * head_of(shape, types).line_length() * size_of::<f16>()
}

/// Where the lines of one sequence lie in a cache. Within a line, the heads follow each other.
#[derive(Clone, Copy)]
struct Layout<'a> {
    form: LineShape,
    head: Head,
    pages: Pages,
    listed: &'a [u32],
}

impl<'a> Layout<'a> {
    fn new(unit: Unit, pages: Pages, listed: &'a [f32]) -> Self {
        let Unit::Lines(form) = unit else { unreachable!("sparse attention has a cache of lines") };
        Self { form, head: head_of(form.shape, form.types), pages, listed: bytemuck::cast_slice(listed) }
    }

    fn of(caches: &'a [(Block<u8>, Unit)], lines: Lines, listed: &'a [f32]) -> (Self, &'a [f16]) {
        let (cache, unit) = &caches[lines.cache.id];
        (Self::new(*unit, lines.pages, listed), bytemuck::cast_slice(cache))
    }

    fn range(&self, line: usize, kv_head: usize) -> std::ops::Range<usize> {
        let LineShape { shape, per_page, .. } = self.form;
        let line = self.pages.page(line / per_page, self.listed) * per_page + line % per_page;
        nth(line * shape.kv_heads + kv_head, self.head.line_length())
    }
}

/// Writes the places of the best scores, in order.
fn choose_best(scores: &[f32], picks: &mut [u32]) {
    let rank = |score: &f32| score.to_bits() ^ ((score.to_bits() as i32 >> 31) as u32 | 1 << 31);
    // The rank of the last one to be picked is found a byte at a time. `ties` of that rank are picked.
    let (mut bar, mut ties) = (0, picks.len());
    for shift in [24, 16, 8, 0] {
        let mut counts = [0; 256];
        for rank in scores.iter().map(rank).filter(|rank| (rank ^ bar) >> shift < 256) {
            counts[(rank >> shift & 255) as usize] += 1;
        }
        let mut digit = 255;
        while counts[digit] < ties {
            ties -= counts[digit];
            digit -= 1;
        }
        bar |= (digit as u32) << shift;
    }
    let mut cells = picks.iter_mut();
    for (place, rank) in (0..).zip(scores.iter().map(rank)) {
        if rank > bar || rank == bar && ties > 0 {
            ties -= usize::from(rank == bar);
            *cells.next().expect("the bar lets just enough through") = place;
        }
    }
}

impl Cpu {
    pub(super) fn store_in_lines(
        &mut self,
        Lines { cache, pages }: Lines,
        first: usize,
        keys: Rows,
        values: Rows,
    ) {
        let ([key_floats, value_floats, listed], []) =
            self.buffers.borrow([keys, values, pages.list(keys)], []);
        let (cache, unit) = &mut self.caches[cache.id];
        let (layout, cache) = (Layout::new(*unit, pages, listed), bytemuck::cast_slice_mut(cache));
        let (head, kv_heads) = (layout.head, layout.form.shape.kv_heads);
        for (row, key) in key_floats.chunks(head.key_width).enumerate() {
            let line = &mut cache[layout.range(first + row / kv_heads, row % kv_heads)];
            head.store_line(line, key, &value_floats[nth(row, head.value_width)]);
        }
    }

    pub(super) fn pick_blocks(&mut self, call: &Pick) {
        let &Pick { sight, position, queries, .. } = call;
        let (kernels, tokens, weight_rows) =
            (self.crew.kernels, queries.count, call.weights.unwrap_or(queries));
        let ([queries, weights, listed], [scores]) =
            self.buffers.borrow([queries, weight_rows, call.keys.pages.list(queries)], [Some(call.scores)]);
        let (layout, cache) = Layout::of(&self.caches, call.keys, listed);
        let blocks = (position + tokens) / sight.ratio;
        self.crew.each_task(blocks.div_ceil(STRIP), |strip, workspace| {
            let (lines, mut found) =
                (strip * STRIP..blocks.min((strip + 1) * STRIP), [[0.0; STRIP]; Pick::MAX_TOKENS]);
            let line_at = &|line| &cache[layout.range(line, 0)];
            let work = SparseAttention { head: layout.head, line_at, lines: lines.clone(), queries };
            kernels.indexer_scores(&work, call.weights.map(|_| weights), &mut found[..tokens], workspace);
            for (token, found) in found[..tokens].iter().enumerate() {
                // SAFETY: each strip of columns goes to one task.
                unsafe { scores.cells(token, lines.clone()) }.copy_from_slice(&found[..lines.len()]);
            }
        });

        let ([scores], [picks]) = self.buffers.borrow([call.scores], [Some(call.picks)]);
        self.crew.each_row(picks, tokens, 5 * blocks, |token, picks| {
            let end = position + token + 1;
            if sight.must_pick(end) {
                choose_best(
                    &scores[token * call.scores.width..][..end / sight.ratio],
                    bytemuck::cast_slice_mut(picks),
                );
            }
        });
    }

    pub(super) fn attend_to_picks(&mut self, call: &AttendPicked) {
        let &AttendPicked { sight, position, queries, .. } = call;
        let (kernels, tokens) = (self.crew.kernels, queries.count);
        let read = [
            queries,
            call.picks.unwrap_or(queries),
            call.near.pages.list(queries),
            call.far.pages.list(queries),
        ];
        let ([queries, picks, near_list, far_list], [output]) =
            self.buffers.borrow(read, [Some(call.output)]);
        let (near, near_cache) = Layout::of(&self.caches, call.near, near_list);
        let (far, far_cache) = Layout::of(&self.caches, call.far, far_list);
        let (shape, sinks) = (near.form.shape, call.sinks.map(|sinks| &*self.vectors[sinks.id]));

        let longest = (position + 1..=position + tokens).map(|end| sight.lines(end)).max().unwrap_or(0);
        let cut = Cut::new(shape, tokens, longest.next_multiple_of(BLOCK), true);
        let job = Job { shape, scale: call.scale, tokens, queries, sinks, output };
        self.attender.run(&mut self.crew, job, cut, |task, outputs, softmaxes, workspace| {
            let (token, end) = (task.tokens[0], position + task.tokens[0] + 1);
            let (positions, must_pick) = (sight.near(end), sight.must_pick(end));
            let line_at = &|index: usize| match index.checked_sub(positions.len()) {
                None => &near_cache[near.range(positions.start + index, task.kv_head)],
                Some(line) if !must_pick => &far_cache[far.range(line, task.kv_head)],
                Some(line) => {
                    let block = picks[token * sight.most + line / sight.spread].to_bits() as usize;
                    &far_cache[far.range(block * sight.spread + line % sight.spread, task.kv_head)]
                }
            };
            let lines = task.segment.start..task.segment.end.min(sight.lines(end));
            let work = SparseAttention { head: near.head, line_at, lines, queries: task.queries };
            kernels.sparse_attention(&work, outputs, softmaxes, workspace);
        });
    }

    pub(super) fn pool_blocks(&mut self, call: &Pool) {
        let &Pool { values, ratio, output, .. } = call;
        let (kernels, stride) = (self.crew.kernels, values.width);
        let ([values, gates], [rows]) =
            self.buffers.borrow([values, call.gates.map_or(values, |gates| gates.0)], [Some(output)]);
        let biases = call.gates.map(|(_, biases)| &*self.vectors[biases.id]);
        self.crew.each_row(rows, output.count, 4 * ratio * stride, |block, row| {
            let Some(biases) = biases else {
                row.fill(0.0);
                let add = |(source, _)| {
                    kernels.add_scaled(row, &values[nth(source, stride)], (ratio as f32).recip())
                };
                return call.sources(block).for_each(add);
            };
            let mut sources = [[&[][..]; 3]; 2 * Pool::MAX_RATIO];
            for (source, (index, column)) in sources.iter_mut().zip(call.sources(block)) {
                let start = index * stride + column;
                *source = [&values[start..], &gates[start..], &biases[index % ratio * stride + column..]];
            }
            kernels.pool(row, &sources[..call.sources(block).count()]);
        });
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn the_best_are_those_of_a_stable_sort(
            scores in prop::collection::vec(prop_oneof![-1e6f32..1e6, (-3i8..3).prop_map(f32::from)], 1..300),
            share in 0.0..1.0f64,
        ) {
            let mut picks = vec![u32::MAX; 1 + (share * scores.len() as f64) as usize];
            super::choose_best(&scores, &mut picks);
            let mut expected: Vec<_> = (0..scores.len() as u32).collect();
            expected.sort_by(|&a, &b| scores[b as usize].total_cmp(&scores[a as usize]));
            expected.truncate(picks.len());
            expected.sort();
            prop_assert_eq!(picks, expected);
        }
    }
}
