//! Sparse attention over all threads: storing KV entries, selecting the top-k blocks, and attending to them.

use half::f16;
use preheat_cpu::attention::{BLOCK, Head};
use preheat_cpu::sparse_attention::SparseAttention;
use preheat_cpu::strips::STRIP;

use super::Cpu;
use super::attention::{PageTable, head_of};
use super::attention_tasks::{Job, Layer, Split};
use super::buffers::Borrowed;
use super::pool::nth;
use crate::backend::cache::SequenceCache;
use crate::backend::sequence::{PoolCall, SparseAttentionCall, TopKCall};
use crate::backend::{CacheUnit, EntryShape, IndexerTopK, Rows};
use crate::ledger::Block;

pub fn page_bytes(EntryShape { shape, types, per_page }: EntryShape) -> usize {
    per_page * shape.kv_heads * head_of(shape, types).entry_length() * size_of::<f16>()
}

/// Where the entries of one sequence lie in a cache. Within an entry, the heads follow each other.
#[derive(Clone, Copy)]
struct Layout<'a> {
    page: EntryShape,
    head: Head,
    pages: PageTable<'a>,
}

impl<'a> Layout<'a> {
    fn new(unit: CacheUnit, pages: PageTable<'a>) -> Self {
        let CacheUnit::Entries(page) = unit else { unreachable!("sparse attention has a cache of entries") };
        Self { page, head: head_of(page.shape, page.types), pages }
    }

    /// The layout of one sequence, and the whole cache's values.
    fn of(
        caches: &'a [(Block<u8>, CacheUnit)],
        cache: SequenceCache,
        scratch: &Borrowed<'a>,
    ) -> (Self, &'a [f16]) {
        let (bytes, unit) = &caches[cache.cache.id];
        (Self::new(*unit, PageTable::new(cache.pages, scratch)), bytemuck::cast_slice(bytes))
    }

    fn range(&self, entry: usize, kv_head: usize) -> std::ops::Range<usize> {
        let EntryShape { shape, per_page, .. } = self.page;
        let in_cache = self.pages.page(entry / per_page) * per_page + entry % per_page;
        nth(in_cache * shape.kv_heads + kv_head, self.head.entry_length())
    }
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
    pub(super) fn run_store_entries(&mut self, cache: SequenceCache, first: usize, keys: Rows, values: Rows) {
        let scratch = self.buffers.borrow();
        let (bytes, unit) = &mut self.caches[cache.cache.id];
        let layout = Layout::new(*unit, PageTable::new(cache.pages, &scratch));
        let cache = bytemuck::cast_slice_mut(bytes);
        let head = layout.head;
        let kv_heads = layout.page.shape.kv_heads;
        let values = scratch.read(values);
        for (row, key) in scratch.read(keys).chunks(head.key_width).enumerate() {
            let entry = &mut cache[layout.range(first + row / kv_heads, row % kv_heads)];
            head.store_entry(entry, key, &values[nth(row, head.value_width)]);
        }
    }

    /// Fills the call's scores, for every block that is complete at its last token.
    pub(super) fn score_blocks(&mut self, call: &TopKCall) {
        let kernels = self.workers.kernels;
        let tokens = call.queries.count;
        let blocks = (call.position + tokens) / call.pattern.block_size;
        let scratch = self.buffers.borrow();
        let queries = scratch.read(call.queries);
        let weights = call.weights.map(|weights| scratch.read(weights));
        let scores = scratch.write(call.scores);
        let (layout, cache) = Layout::of(&self.caches, call.keys, &scratch);
        self.workers.each_task(blocks.div_ceil(STRIP), |strip, workspace| {
            let entries = strip * STRIP..blocks.min((strip + 1) * STRIP);
            let found = &mut [[0.0; STRIP]; IndexerTopK::MAX_TOKENS][..tokens];
            let entry_at = &|block| &cache[layout.range(block, 0)];
            let work = SparseAttention { head: layout.head, entry_at, entries: entries.clone(), queries };
            kernels.indexer_scores(&work, weights, found, workspace);
            for (token, found) in found.iter().enumerate() {
                // SAFETY: each strip of columns goes to one task.
                unsafe { scores.cells(token, entries.clone()) }.copy_from_slice(&found[..entries.len()]);
            }
        });
    }

    /// Selects by those scores, for each token that has more blocks than it attends to.
    pub(super) fn select_blocks(&mut self, call: &TopKCall) {
        let &TopKCall { pattern, position, .. } = call;
        let tokens = call.queries.count;
        let scratch = self.buffers.borrow();
        let scores = scratch.read(call.scores);
        // The selection passes over a token's scores five times.
        let cost = 5 * ((position + tokens) / pattern.block_size);
        self.workers.each_row(scratch.write(call.selected), tokens, cost, |token, selected| {
            let context = position + token + 1;
            if pattern.needs_selection(context) {
                top_k(&scores[token * call.scores.width..][..context / pattern.block_size], selected);
            }
        });
    }

    pub(super) fn run_sparse_attention(&mut self, call: &SparseAttentionCall) {
        let &SparseAttentionCall { pattern, position, scale, .. } = call;
        let kernels = self.workers.kernels;
        let tokens = call.queries.count;
        let scratch = self.buffers.borrow();
        let selected = call.selected.map_or(&[][..], |selected| scratch.read(selected));
        let (local, local_cache) = Layout::of(&self.caches, call.local, &scratch);
        let (blocks, block_cache) = Layout::of(&self.caches, call.blocks, &scratch);
        let shape = local.page.shape;
        let sinks = call.sinks.map(|sinks| &*self.vectors[sinks.id]);

        let entry_counts = (position + 1..=position + tokens).map(|context| pattern.entries(context));
        let longest = entry_counts.clone().max().unwrap_or(0);
        let split = Split::new(shape, tokens, longest.next_multiple_of(BLOCK), true);
        let queries = scratch.read(call.queries);
        let layer = Layer { shape, scale, sinks, output: scratch.write(call.output) };
        let job = Job { tokens, queries, first_output: 0, split };
        self.attention.count_products(shape, entry_counts.sum());
        self.attention.run(&mut self.workers, layer, &[job], |task, outputs, softmaxes, workspace| {
            let token = task.tokens[0];
            let context = position + token + 1;
            let positions = pattern.local_positions(context);
            let has_selection = pattern.needs_selection(context);
            let selections = pattern.selections(shape.kv_heads);
            let selection = token * selections + task.kv_head % selections;
            // A token's entries are numbered with the local ones first, and then those of its blocks.
            let entry_at = &|index: usize| match index.checked_sub(positions.len()) {
                None => &local_cache[local.range(positions.start + index, task.kv_head)],
                Some(entry) if !has_selection => &block_cache[blocks.range(entry, task.kv_head)],
                Some(entry) => {
                    let block = selected[selection * pattern.top_k + entry / pattern.block_entries] as usize;
                    let entry = block * pattern.block_entries + entry % pattern.block_entries;
                    &block_cache[blocks.range(entry, task.kv_head)]
                }
            };
            let entries = task.segment.start..task.segment.end.min(pattern.entries(context));
            let work = SparseAttention { head: local.head, entry_at, entries, queries: task.queries };
            kernels.sparse_attention(&work, outputs, softmaxes, workspace);
        });
    }

    pub(super) fn run_pool(&mut self, call: &PoolCall) {
        let &PoolCall { block_size, output, .. } = call;
        let kernels = self.workers.kernels;
        let stride = call.values.width;
        let scratch = self.buffers.borrow();
        let values = scratch.read(call.values);
        let gates = call.gates.map_or(&[][..], |(gates, _)| scratch.read(gates));
        let rows = scratch.write(output);
        let biases = call.gates.map(|(_, biases)| &*self.vectors[biases.id]);
        self.workers.each_row(rows, output.count, 4 * block_size * stride, |block, row| {
            let Some(biases) = biases else {
                row.fill(0.0);
                let add = |(source, _)| {
                    kernels.add_scaled(row, &values[nth(source, stride)], (block_size as f32).recip())
                };
                return call.sources(block).for_each(add);
            };
            let mut sources = [[&[][..]; 3]; 2 * PoolCall::MAX_BLOCK_SIZE];
            for (source, (index, column)) in sources.iter_mut().zip(call.sources(block)) {
                let start = index * stride + column;
                *source =
                    [&values[start..], &gates[start..], &biases[index % block_size * stride + column..]];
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
