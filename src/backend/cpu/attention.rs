//! Dense attention: where a sequence's keys and values lie, and attending for several sequences at once.

use std::ops::Range;

use half::f16;

use super::attention_tasks::{Job, Layer, Split, TiledAttention, task_rows};
use super::buffers::Borrowed;
use super::pool::{SharedSlice, nth};
use super::workers::Workers;
use crate::backend::cache::Pages;
use crate::backend::sequence::MAX_ATTENDING;
use crate::backend::{AttentionShape, PAGE, Window};
use crate::settings::CacheTypes;
use preheat_cpu::attention::{Attention, BLOCK, Head, MAX_QUERIES};

/// The pages of one sequence, with any table at hand.
#[derive(Clone, Copy)]
pub enum PageTable<'a> {
    Ring { first: usize, count: usize },
    Table(&'a [u32]),
}

impl<'a> PageTable<'a> {
    pub fn new(pages: Pages, scratch: &Borrowed<'a>) -> Self {
        match pages {
            Pages::Ring { first, count } => Self::Ring { first, count },
            Pages::Table(table) => Self::Table(scratch.read(table)),
        }
    }

    /// The cache's page that is the sequence's page `index`.
    pub fn page(self, index: usize) -> usize {
        match self {
            Self::Ring { first, count } => first + index % count,
            Self::Table(table) => table[index] as usize,
        }
    }
}

/// Where the blocks of one sequence lie in a cache. A page is its blocks of positions, one after another, and
/// within each the heads follow each other.
#[derive(Clone, Copy)]
pub struct Blocks<'a> {
    pub head: Head,
    kv_heads: usize,
    pages: PageTable<'a>,
}

impl<'a> Blocks<'a> {
    pub fn new(shape: AttentionShape, types: CacheTypes, pages: PageTable<'a>) -> Self {
        Self { head: head_of(shape, types), kv_heads: shape.kv_heads, pages }
    }

    /// Where in the cache the block with this position lies.
    pub fn range(&self, position: usize, kv_head: usize) -> Range<usize> {
        let page = self.pages.page(position / PAGE);
        nth((page * PAGE + position % PAGE) / BLOCK * self.kv_heads + kv_head, self.head.block_length())
    }
}

pub fn head_of(
    AttentionShape { key_width, value_width, values_in_keys, .. }: AttentionShape,
    types: CacheTypes,
) -> Head {
    Head { key_width, value_width, values_in_keys, types }
}

pub fn page_bytes(shape: AttentionShape, types: CacheTypes) -> usize {
    PAGE / BLOCK * shape.kv_heads * head_of(shape, types).block_length() * size_of::<f16>()
}

/// The keys and values of consecutive tokens of one sequence, and their place in its cache.
#[derive(Clone, Copy)]
pub struct NewEntries<'a> {
    pub blocks: Blocks<'a>,
    pub position: usize,
    pub tokens: usize,
    pub keys: &'a [f32],
    pub values: &'a [f32],
}

impl NewEntries<'_> {
    /// The length of the sequence with these tokens.
    pub fn end(&self) -> usize {
        self.position + self.tokens
    }

    pub fn append(&self, workers: &mut Workers, cache: SharedSlice<f16>) {
        let Blocks { head, kv_heads, .. } = self.blocks;
        let first_block = self.position / BLOCK;
        let blocks = self.end().div_ceil(BLOCK) - first_block;
        let floats = self.tokens.min(BLOCK) * (head.key_width + head.value_width);
        workers.each_index(kv_heads * blocks, floats, |task| {
            // SAFETY: each block of each head goes to one task.
            unsafe { self.store(cache, task / blocks, nth(first_block + task % blocks, BLOCK)) };
        });
    }

    /// Stores one head of those tokens that lie within `positions`.
    ///
    /// # Safety
    /// Nothing else may use that head's blocks of these positions.
    unsafe fn store(&self, cache: SharedSlice<f16>, kv_head: usize, positions: Range<usize>) {
        let Blocks { head, kv_heads, .. } = self.blocks;
        for position in self.position.max(positions.start)..self.end().min(positions.end) {
            let row = (position - self.position) * kv_heads + kv_head;
            // SAFETY: the caller vouches for the block.
            let block = unsafe { cache.get_mut(self.blocks.range(position, kv_head)) };
            head.store(
                block,
                position,
                &self.keys[nth(row, head.key_width)],
                &self.values[nth(row, head.value_width)],
            );
        }
    }
}

impl TiledAttention {
    /// Attends, after storing each sequence's entries in the cache if it `appends`. A sequence's queries are those of its last tokens, and
    /// their outputs follow each other.
    pub fn attend(
        &mut self,
        workers: &mut Workers,
        layer: Layer,
        (cache, window, appends): (&mut [f16], Window, bool),
        sequences: &[(NewEntries, &[f32])],
    ) {
        let kernels = workers.kernels;
        let shape = layer.shape;
        let cache = SharedSlice::new(cache);
        // For a token whose context ends at `end`, this is the start of the first block that its window reaches.
        let first_seen = |end: usize| window.start(end) / BLOCK * BLOCK;
        let mut jobs = [Job { tokens: 0, queries: &[], first_output: 0, split: Split::NONE }; MAX_ATTENDING];
        let jobs = &mut jobs[..sequences.len()];
        let mut first_output = 0;
        for (job, &(entries, queries)) in jobs.iter_mut().zip(sequences) {
            let tokens = queries.len() / (shape.heads * shape.key_width);
            let first_end = entries.end() - tokens + 1;
            if tokens > 0 {
                let split = Split::new(shape, tokens, entries.end() - first_seen(first_end), false);
                *job = Job { tokens, queries, first_output, split };
            }
            first_output += tokens;
            self.count_products(shape, (first_end..=entries.end()).map(|end| end - window.start(end)).sum());
        }
        let jobs = &*jobs;

        // If only one task reads a new entry's block, it stores the entry too, and so loads those cache lines only once.
        let task_rows = task_rows(workers, shape, jobs);
        let stores_in_tasks = |job: usize| {
            let tokens = sequences[job].0.tokens;
            appends && jobs[job].tokens == tokens && tokens * (shape.heads / shape.kv_heads) <= task_rows
        };
        for job in (0..jobs.len()).filter(|&job| appends && !stores_in_tasks(job)) {
            sequences[job].0.append(workers, cache);
        }
        self.run(workers, layer, jobs, |task, outputs, softmaxes, _| {
            let entries = &sequences[task.job].0;
            let first_end = entries.end() - jobs[task.job].tokens + 1;
            let start = first_seen(first_end);
            let segment = start + task.segment.start..start + task.segment.end;
            if stores_in_tasks(task.job) {
                // SAFETY: a segment is whole blocks, and each segment of each head has one task.
                unsafe { entries.store(cache, task.kv_head, segment.clone()) };
            }
            let ends = &mut [0; MAX_QUERIES][..task.tokens.len()];
            ends.iter_mut().zip(task.tokens).for_each(|(end, token)| *end = first_end + token);
            let work = Attention {
                head: entries.blocks.head,
                // SAFETY: no other task writes to this segment of this head.
                block_at: &|position| unsafe { cache.get(entries.blocks.range(position, task.kv_head)) },
                positions: segment.start.max(first_seen(ends[0]))..ends[ends.len() - 1].min(segment.end),
                queries: task.queries,
                ends,
                window,
            };
            kernels.attend(&work, outputs, softmaxes);
        });
    }
}
