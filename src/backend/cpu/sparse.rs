//! Sparse attention over all threads: storing KV entries, pooling blocks, and attending to the selected ones.

mod indexer;

use half::f16;
use preheat_cpu::attention::{BLOCK, Head};
use preheat_cpu::sparse_attention::SparseAttention;

use super::Cpu;
use super::attention::{PageTable, head_of};
use super::attention_tasks::{Job, Layer, Split};
use super::buffers::Borrowed;
use super::pool::nth;
use crate::backend::cache::SequenceCache;
use crate::backend::sequence::{PoolCall, SparseAttentionCall};
use crate::backend::{CacheUnit, EntryShape, Rows};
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
