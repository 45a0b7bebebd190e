//! The indexer of sparse attention over all threads: scoring blocks, and selecting the top-k of them.

use preheat_cpu::attention::{Head, Softmax};
use preheat_cpu::sparse_attention::SparseAttention;
use preheat_cpu::strips::STRIP;

use super::Layout;
use crate::backend::IndexerTopK;
use crate::backend::cpu::Cpu;
use crate::backend::cpu::buffers::Borrowed;
use crate::backend::cpu::pool::nth;
use crate::backend::sequence::TopKCall;

const MAX_SELECTIONS: usize = IndexerTopK::MAX_SELECTIONS;

/// The blocks that one token selects among, numbered in the order of their positions.
struct Candidates<'a> {
    count: usize,
    /// The groups of blocks that an earlier selection has kept. Without one, every block is a candidate.
    groups: &'a [u32],
    group_blocks: usize,
    /// How many blocks lie in the other groups. The local blocks follow all groups.
    skipped: usize,
}

impl<'a> Candidates<'a> {
    /// `kept` is that earlier selection, for all tokens of the call.
    fn of(call: &TopKCall, kept: &'a [u32], token: usize) -> Self {
        let context = call.position + token + 1;
        let blocks = call.pattern.blocks(context);
        let Some((coarse, _)) = call.candidates.filter(|(coarse, _)| coarse.needs_selection(context)) else {
            return Self { count: blocks, groups: &[], group_blocks: 1, skipped: 0 };
        };
        let group_blocks = coarse.block_size / call.pattern.block_size;
        let skipped = (coarse.blocks(context) - coarse.top_k) * group_blocks;
        Self { count: blocks - skipped, groups: &kept[nth(token, coarse.top_k)], group_blocks, skipped }
    }

    fn block(&self, index: usize) -> usize {
        if index >= self.groups.len() * self.group_blocks {
            return index + self.skipped;
        }
        self.groups[index / self.group_blocks] as usize * self.group_blocks + index % self.group_blocks
    }
}

fn earlier_selection<'a>(call: &TopKCall, scratch: &Borrowed<'a>) -> &'a [u32] {
    call.candidates.map_or(&[], |(_, selected)| scratch.read(selected))
}

/// Fills `selected` with the indices of the best scores, in rising order. Of equal scores, the earlier wins.
fn top_k(scores: &[f32], selected: &mut [u32]) {
    // Maps a float to an integer key of the same order.
    let key = |score: &f32| score.to_bits() ^ ((score.to_bits() as i32 >> 31) as u32 | 1 << 31);
    // A radix select finds the k-th best key, a byte at a time. `ties` scores with just that key are selected.
    let mut threshold = 0;
    let mut ties = selected.len();
    for shift in [24, 16, 8, 0] {
        let mut counts = [0; 256];
        for key in scores.iter().map(key).filter(|key| (key ^ threshold) >> shift < 256) {
            counts[(key >> shift & 255) as usize] += 1;
        }
        let mut digit = 255;
        while counts[digit] < ties {
            ties -= counts[digit];
            digit -= 1;
        }
        threshold |= (digit as u32) << shift;
    }
    let mut cells = selected.iter_mut();
    for (index, key) in (0..).zip(scores.iter().map(key)) {
        if key > threshold || key == threshold && ties > 0 {
            ties -= usize::from(key == threshold);
            *cells.next().expect("the threshold lets just enough through") = index;
        }
    }
}

impl Cpu {
    /// Fills the call's scores: a row for each selection, with a column for each of its candidates.
    pub(in crate::backend::cpu) fn score_blocks(&mut self, call: &TopKCall) {
        if call.pattern.by_kv_head { self.score_by_head(call) } else { self.score_by_token(call) }
    }

    fn score_by_token(&mut self, call: &TopKCall) {
        let kernels = self.workers.kernels;
        let block_keys = call.block_keys;
        let scratch = self.buffers.borrow();
        let queries = scratch.read(call.queries);
        let weights = call.weights.map(|weights| (scratch.read(weights), weights.width));
        let kept = earlier_selection(call, &scratch);
        let scores = scratch.write(call.scores);
        let (layout, cache) = Layout::of(&self.caches, call.keys, &scratch);

        // A task takes one strip of keys, or one larger block, for all tokens that have the same candidates.
        let tokens = call.queries.count;
        let task_tokens = if call.candidates.is_some() { 1 } else { tokens };
        let task_blocks = (STRIP / block_keys).max(1);
        let most_blocks = (0..tokens).map(|token| Candidates::of(call, kept, token).count).max().unwrap_or(0);
        let parts = most_blocks.div_ceil(task_blocks);
        self.workers.each_task(tokens / task_tokens * parts, |task, workspace| {
            let group = task / parts;
            let own_tokens = nth(group, task_tokens);
            let candidates = Candidates::of(call, kept, own_tokens.end - 1);
            let first = task % parts * task_blocks;
            let blocks = first..candidates.count.min(first + task_blocks);
            let keys = blocks.start * block_keys..blocks.end * block_keys;
            let queries = &queries[nth(group, task_tokens * call.queries.width)];
            let weights = weights.map(|(weights, heads)| &weights[nth(group, task_tokens * heads)]);
            // Where there are fewer candidates than blocks, each block has one key.
            let entry_at = &|key| &cache[layout.range(candidates.block(key), 0)];
            for start in keys.clone().step_by(STRIP) {
                let entries = start..keys.end.min(start + STRIP);
                let found = &mut [[0.0; STRIP]; MAX_SELECTIONS][..task_tokens];
                let work = SparseAttention { head: layout.head, entry_at, entries: entries.clone(), queries };
                kernels.indexer_scores(&work, weights, found, workspace);
                for (token, found) in own_tokens.clone().zip(found) {
                    // SAFETY: these columns of these rows go to one task.
                    let cells = unsafe { scores.cells(token, blocks.clone()) };
                    for (cell, own) in cells.iter_mut().zip(found[..entries.len()].chunks(block_keys)) {
                        let earlier = if start == keys.start { f32::MIN } else { *cell };
                        *cell = own.iter().copied().fold(earlier, f32::max);
                    }
                }
            }
        });
    }

    /// A head's best product with the keys of a block is the largest score of its attention to that block.
    fn score_by_head(&mut self, call: &TopKCall) {
        let kernels = self.workers.kernels;
        let scratch = self.buffers.borrow();
        let queries = scratch.read(call.queries);
        let scores = scratch.write(call.scores);
        let (layout, cache) = Layout::of(&self.caches, call.keys, &scratch);
        // The attention's outputs are not needed, so they are as narrow as they can be.
        let head = Head { value_width: STRIP.min(layout.head.key_width), ..layout.head };
        let blocks = call.pattern.blocks(call.position + call.queries.count);
        self.workers.each_task(blocks, |block, workspace| {
            let entry_at = &|key| &cache[layout.range(key, 0)];
            let work = SparseAttention { head, entry_at, entries: nth(block, call.block_keys), queries };
            let softmaxes = &mut [Softmax::EMPTY; MAX_SELECTIONS][..call.scores.count];
            kernels.sparse_attention(&work, &mut [0.0; MAX_SELECTIONS * STRIP], softmaxes, workspace);
            for (selection, softmax) in softmaxes.iter().enumerate() {
                // SAFETY: each column goes to one task.
                unsafe { scores.cells(selection, block..block + 1) }.fill(softmax.largest);
            }
        });
    }

    /// Selects by those scores, for each token that has more blocks than it attends to.
    pub(in crate::backend::cpu) fn select_blocks(&mut self, call: &TopKCall) {
        let &TopKCall { pattern, position, .. } = call;
        let tokens = call.queries.count;
        let selections = call.selected.split(pattern.top_k);
        let scratch = self.buffers.borrow();
        let scores = scratch.read(call.scores);
        let kept = earlier_selection(call, &scratch);
        // The selection passes over its scores five times.
        let cost = 5 * pattern.blocks(position + tokens);
        self.workers.each_row(scratch.write(selections), selections.count, cost, |selection, selected| {
            let token = selection * tokens / selections.count;
            if pattern.needs_selection(position + token + 1) {
                let candidates = Candidates::of(call, kept, token);
                top_k(&scores[selection * call.scores.width..][..candidates.count], selected);
                selected.iter_mut().for_each(|index| *index = candidates.block(*index as usize) as u32);
            }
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
            let mut selected = vec![u32::MAX; 1 + (share * scores.len() as f64) as usize];
            super::top_k(&scores, &mut selected);
            let mut expected: Vec<_> = (0..scores.len() as u32).collect();
            expected.sort_by(|&a, &b| scores[b as usize].total_cmp(&scores[a as usize]));
            expected.truncate(selected.len());
            expected.sort();
            prop_assert_eq!(selected, expected);
        }
    }
}
