//! Attention over all threads. Its scratch does not grow with the context.

use std::ops::Range;

use half::f16;

use super::buffers::{Borrowed, Output};
use super::pool::{SharedSlice, nth};
use super::workers::Workers;
use crate::backend::cache::Pages;
use crate::backend::sequence::AttentionCall;
use crate::backend::{AttentionShape, PAGE};
use crate::error::Result;
use crate::ledger::{Block, Item, Ledger};
use crate::settings::CacheTypes;
use preheat_cpu::attention::{Attention, BLOCK, Head, MAX_QUERIES, Softmax};

/// Up to so many tokens make too few tasks for the threads. Their context is therefore cut into segments, whose
/// results are merged afterwards, as in flash decoding.
const SPLIT_TOKENS: usize = 4;
const MAX_SEGMENTS: usize = 16;
/// A segment is at least so many products of queries and keys, or four blocks.
const MIN_SEGMENT_PRODUCTS: usize = 1 << 17;

#[derive(Default)]
pub struct TiledAttention {
    /// For each query row and segment: its softmax, then its undivided output.
    partials: Block<f32>,
    partial_floats: usize,
}

const SOFTMAX_FLOATS: usize = size_of::<Softmax>() / size_of::<f32>();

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
    head: Head,
    kv_heads: usize,
    pages: PageTable<'a>,
}

impl<'a> Blocks<'a> {
    pub fn new(shape: AttentionShape, types: CacheTypes, pages: PageTable<'a>) -> Self {
        Self { head: head_of(shape, types), kv_heads: shape.kv_heads, pages }
    }

    fn start(&self, position: usize, kv_head: usize) -> usize {
        let page = self.pages.page(position / PAGE);
        ((page * PAGE + position % PAGE) / BLOCK * self.kv_heads + kv_head) * self.head.block_length()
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

pub fn append(
    workers: &mut Workers,
    call: &AttentionCall,
    cache: &mut [f16],
    blocks: Blocks,
    keys: &[f32],
    values: &[f32],
) {
    let Blocks { head, kv_heads, .. } = blocks;
    let tokens = call.keys.count;
    let cache = SharedSlice::new(cache);
    workers.each_index(kv_heads, tokens * (head.key_width + head.value_width), |kv_head| {
        for token in 0..tokens {
            let position = call.position + token;
            let row = token * kv_heads + kv_head;
            let start = blocks.start(position, kv_head);
            // SAFETY: each head goes to one task.
            let block = unsafe { cache.get_mut(start..start + head.block_length()) };
            head.store(block, position, &keys[nth(row, head.key_width)], &values[nth(row, head.value_width)]);
        }
    });
}

/// The query rows of consecutive tokens, and where their outputs go.
#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub shape: AttentionShape,
    pub scale: f32,
    pub tokens: usize,
    pub queries: &'a [f32],
    pub sinks: Option<&'a [f32]>,
    pub output: Output<'a>,
}

/// How a job is cut into tasks.
#[derive(Clone, Copy)]
pub struct Split {
    segments: usize,
    segment_length: usize,
    /// The tokens whose rows may be in one task.
    tokens_per_task: usize,
}

impl Split {
    /// The split for a context of `length`. With `by_token`, each token attends to positions of its own, so no task
    /// has rows of two tokens.
    pub fn new(shape: AttentionShape, tokens: usize, length: usize, by_token: bool) -> Self {
        let shortest =
            (MIN_SEGMENT_PRODUCTS / (shape.heads / shape.kv_heads * shape.key_width)).min(4 * BLOCK);
        let segment_length = match tokens <= SPLIT_TOKENS {
            true => length.div_ceil(MAX_SEGMENTS).max(shortest).next_multiple_of(BLOCK),
            false => length,
        };
        Self {
            segments: length.div_ceil(segment_length),
            segment_length,
            tokens_per_task: if by_token { 1 } else { tokens },
        }
    }
}

/// Query rows that share a head, and their part of the context.
pub struct Task<'a> {
    pub kv_head: usize,
    pub segment: Range<usize>,
    /// The token of each row.
    pub tokens: &'a [usize],
    /// The queries have already been multiplied by the scale.
    pub queries: &'a [f32],
}

impl TiledAttention {
    /// Returns the floats that each thread's workspace must have.
    pub fn reserve(&mut self, shape: AttentionShape, tokens: usize) -> usize {
        let value_width = head_of(shape, CacheTypes::default()).padded_value_width();
        let rows = tokens.min(SPLIT_TOKENS) * shape.heads;
        self.partial_floats = self.partial_floats.max(rows * MAX_SEGMENTS * (SOFTMAX_FLOATS + value_width));
        MAX_QUERIES * (shape.key_width + value_width)
    }

    pub fn commit(&mut self, ledger: &mut Ledger) -> Result<()> {
        self.partials = ledger.allocate(Item::Scratch, self.partial_floats)?;
        Ok(())
    }

    pub fn attend(
        &mut self,
        workers: &mut Workers,
        call: &AttentionCall,
        (cache, blocks): (&[f16], Blocks),
        (queries, sinks): (&[f32], Option<&[f32]>),
        output: Output,
    ) {
        let kernels = workers.kernels;
        let tokens = call.queries.count;
        let length = call.position + call.keys.count;
        // For a token whose context ends at `end`, this is the start of the first block that its window reaches.
        let first_seen = |end: usize| end.saturating_sub(call.window) / BLOCK * BLOCK;
        let start = first_seen(length - tokens + 1);
        let job = Job { shape: call.shape, scale: call.scale, tokens, queries, sinks, output };
        self.run(
            workers,
            job,
            Split::new(call.shape, tokens, length - start, false),
            |task, outputs, softmaxes, _| {
                let ends = &mut [0; MAX_QUERIES][..task.tokens.len()];
                ends.iter_mut().zip(task.tokens).for_each(|(end, token)| *end = length - tokens + token + 1);
                let work = Attention {
                    head: blocks.head,
                    cache,
                    block_at: &|position| blocks.start(position, task.kv_head),
                    positions: (start + task.segment.start).max(first_seen(ends[0]))
                        ..ends[ends.len() - 1].min(start + task.segment.end),
                    queries: task.queries,
                    ends,
                    window: call.window,
                };
                kernels.attend(&work, outputs, softmaxes);
            },
        );
    }

    /// `attend` writes a task's undivided outputs and its softmaxes, and gets the rest of its thread's workspace.
    pub fn run(
        &mut self,
        workers: &mut Workers,
        Job { shape, scale, tokens, queries, sinks, output }: Job,
        Split { segments, segment_length, tokens_per_task }: Split,
        attend: impl Fn(Task, &mut [f32], &mut [Softmax], &mut [f32]) + Sync,
    ) {
        let AttentionShape { heads, kv_heads, key_width, value_width, .. } = shape;
        let kernels = workers.kernels;
        let group_size = heads / kv_heads;
        let padded_width = head_of(shape, CacheTypes::default()).padded_value_width();
        let run_chunks = (tokens_per_task * group_size).div_ceil(MAX_QUERIES);
        let chunks = tokens / tokens_per_task * run_chunks;
        let sink_weight =
            |head: usize, largest: f32| sinks.map_or(0.0, |sinks| (sinks[head] - largest).exp());
        let partials = SharedSlice::new(&mut self.partials);
        let partial_width = SOFTMAX_FLOATS + padded_width;

        workers.each_task(kv_heads * chunks * segments, |task, workspace| {
            let kv_head = task / segments / chunks;
            let chunk = task / segments % chunks;
            let segment = task % segments;
            // The token and the head of each query row of this task.
            let rows =
                nth(chunk / run_chunks, tokens_per_task * group_size).skip(chunk % run_chunks * MAX_QUERIES);
            let rows =
                rows.take(MAX_QUERIES).map(|row| (row / group_size, kv_head * group_size + row % group_size));
            let (scaled, rest) = workspace.split_at_mut(MAX_QUERIES * key_width);
            let (outputs, rest) = rest.split_at_mut(MAX_QUERIES * padded_width);
            let mut tokens = [0; MAX_QUERIES];
            let mut softmaxes = [Softmax::EMPTY; MAX_QUERIES];
            for (row, (token, query_head)) in rows.clone().enumerate() {
                let query = &queries[nth(token * heads + query_head, key_width)];
                scaled[nth(row, key_width)].iter_mut().zip(query).for_each(|(to, from)| *to = from * scale);
                tokens[row] = token;
            }
            let tokens = &tokens[..rows.len()];
            let queries = &scaled[..rows.len() * key_width];
            attend(
                Task { kv_head, segment: nth(segment, segment_length), tokens, queries },
                outputs,
                &mut softmaxes,
                rest,
            );

            for (((token, query_head), sums), softmax) in
                rows.zip(outputs.chunks(padded_width)).zip(softmaxes)
            {
                if segments == 1 {
                    // SAFETY: each head of each token is in one task.
                    let cells = unsafe { output.cells(token, nth(query_head, value_width)) };
                    let factor = (softmax.sum + sink_weight(query_head, softmax.largest)).recip();
                    cells.iter_mut().zip(sums).for_each(|(cell, sum)| *cell = sum * factor);
                } else {
                    let index = (token * heads + query_head) * segments + segment;
                    // SAFETY: each segment of each head of each token is in one task.
                    let partial = unsafe { partials.get_mut(nth(index, partial_width)) };
                    partial[..SOFTMAX_FLOATS].copy_from_slice(&[softmax.largest, softmax.sum]);
                    partial[SOFTMAX_FLOATS..].copy_from_slice(sums);
                }
            }
        });

        if segments > 1 {
            let partials = &*self.partials;
            workers.each_index(tokens * heads, segments * partial_width, |row| {
                let partials = partials[nth(row, segments * partial_width)].chunks(partial_width);
                let largest = partials.clone().fold(f32::MIN, |largest, partial| largest.max(partial[0]));
                let share = |partial: &[f32]| (partial[0] - largest).exp();
                let sum: f32 = partials.clone().map(|partial| share(partial) * partial[1]).sum();
                let sum = sum + sink_weight(row % heads, largest);
                // SAFETY: each head of each token is in one task.
                let cells = unsafe { output.cells(row / heads, nth(row % heads, value_width)) };
                cells.fill(0.0);
                for partial in partials {
                    kernels.add_scaled(cells, &partial[SOFTMAX_FLOATS..], share(partial) / sum);
                }
            });
        }
    }
}
