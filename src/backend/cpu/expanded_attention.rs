//! Latent attention for many tokens of one sequence, with the latents expanded into keys and values.
//!
//! A few heads are taken at a time, and their context a *segment* at a time. The threads first expand the segment, and
//! then attend to it. Each query's result is added to that of the earlier segments, as in an online softmax.

use std::ops::Range;

use half::f16;
use preheat_cpu::attention::{Attention, BLOCK, Head, MAX_QUERIES, Softmax};
use preheat_cpu::latent::Expansion;
use preheat_cpu::{Unary, Weights};

use super::Cpu;
use super::attention::{Blocks, NewEntries, PageTable, head_of};
use super::buffers::Output;
use super::ops::weights;
use super::pool::{SharedSlice, nth};
use super::workers::Workers;
use crate::backend::{AttentionShape, CacheUnit, ExpandedAttention, MatrixShape, Run};
use crate::error::Result;
use crate::ledger::{Block, Item, Ledger};
use crate::settings::CacheTypes;

const SEGMENT_BLOCKS: usize = 8;
/// One head's segment is a few tasks. A head is taken for every so many threads, so that each gets some.
const THREADS_PER_HEAD: usize = 2;
const MIN_HEADS_AT_ONCE: usize = 2;
/// So many rows of the matrix of keys are transposed together, which fills whole cache lines.
const TRANSPOSED_ROWS: usize = 16;

/// The scratch for the heads that are taken at once.
#[derive(Default)]
pub struct Expander {
    heads_at_once: usize,
    /// Their matrices as [`Expansion`] takes them.
    weights: Block<f32>,
    weight_floats: usize,
    /// A segment of their keys and values.
    blocks: Block<f16>,
    block_halves: usize,
    /// For each of their queries.
    softmaxes: Block<Softmax>,
    tokens: usize,
}

fn expansion_of(
    latents: Head,
    heads: usize,
    [into_latent, from_latent]: [MatrixShape; 2],
) -> Expansion<'static> {
    Expansion { latents, nope_width: into_latent.width, value_width: from_latent.rows / heads, weights: &[] }
}

fn weight_floats(expansion: &Expansion) -> usize {
    (expansion.nope_width + expansion.value_width) * expansion.latents.key_width
}

impl Expander {
    /// Returns the floats that each thread's workspace must have.
    pub fn reserve(
        &mut self,
        shape: AttentionShape,
        matrices: [MatrixShape; 2],
        tokens: usize,
        threads: usize,
    ) -> usize {
        let expansion = expansion_of(head_of(shape, CacheTypes::default()), shape.heads, matrices);
        let head = expansion.head();
        let heads_at_once = (threads / THREADS_PER_HEAD).max(MIN_HEADS_AT_ONCE).min(shape.heads);
        self.heads_at_once = self.heads_at_once.max(heads_at_once);
        self.weight_floats = self.weight_floats.max(weight_floats(&expansion));
        self.block_halves = self.block_halves.max(SEGMENT_BLOCKS * head.block_length());
        self.tokens = self.tokens.max(tokens);
        // That of attention is also enough for the rows that are transposed together.
        expansion.workspace_floats().max(MAX_QUERIES * (head.key_width + head.padded_value_width()))
    }

    pub fn commit(&mut self, ledger: &mut Ledger) -> Result<()> {
        self.weights = ledger.allocate(Item::Scratch, self.heads_at_once * self.weight_floats)?;
        self.blocks = ledger.allocate(Item::Scratch, self.heads_at_once * self.block_halves)?;
        self.softmaxes = ledger.allocate(Item::Scratch, self.heads_at_once * self.tokens)?;
        Ok(())
    }

    /// Decodes the matrices of these heads.
    fn load_weights(&mut self, workers: &mut Workers, work: &Work, heads: &Range<usize>) {
        let Expansion { latents, nope_width, value_width, .. } = work.expansion;
        let [into_latent, from_latent] = work.matrices;
        let latent_width = latents.value_width;
        let rows = Output::new(&mut self.weights, latents.key_width);
        let head_rows = nope_width + value_width;
        let key_tasks = latent_width.div_ceil(TRANSPOSED_ROWS);
        let head_tasks = key_tasks + value_width;
        workers.each_task(heads.len() * head_tasks, |task, workspace| {
            let first_row = task / head_tasks * head_rows;
            let head = heads.start + task / head_tasks;
            let task = task % head_tasks;
            if let Some(row) = task.checked_sub(key_tasks) {
                // SAFETY: each row of values goes to one task.
                let cells = unsafe { rows.cells(first_row + nope_width + row, 0..latent_width) };
                return from_latent
                    .kind
                    .dequantize(from_latent.part(&nth(head * value_width + row, 1)).bytes, cells);
            }
            let columns = task * TRANSPOSED_ROWS..latent_width.min((task + 1) * TRANSPOSED_ROWS);
            let decoded = &mut workspace[..columns.len() * nope_width];
            into_latent
                .kind
                .dequantize(into_latent.part(&nth(head, latent_width)).part(&columns).bytes, decoded);
            for row in 0..nope_width {
                // SAFETY: these columns of the rows of keys go to one task.
                let cells = unsafe { rows.cells(first_row + row, columns.clone()) };
                for (cell, &weight) in cells.iter_mut().zip(decoded[row..].iter().step_by(nope_width)) {
                    *cell = weight;
                }
            }
        });
    }

    fn expand(&mut self, workers: &mut Workers, work: &Work, heads: usize, segment: &Range<usize>) {
        let kernels = workers.kernels;
        let block_length = work.expansion.head().block_length();
        let count = segment.len().div_ceil(BLOCK);
        let blocks = SharedSlice::new(&mut self.blocks);
        let weights = &*self.weights;
        workers.each_task(heads * count, |task, workspace| {
            let head = task / count;
            let index = task % count;
            let expansion =
                Expansion { weights: &weights[nth(head, weight_floats(&work.expansion))], ..work.expansion };
            let latents = &work.cache[work.entries.blocks.range(segment.start + index * BLOCK, 0)];
            // SAFETY: each block of each head goes to one task.
            let block = unsafe { blocks.get_mut(nth(head * SEGMENT_BLOCKS + index, block_length)) };
            kernels.expand_latents(&expansion, latents, block, workspace);
        });
    }

    fn attend(&mut self, workers: &mut Workers, work: &Work, heads: &Range<usize>, segment: &Range<usize>) {
        let kernels = workers.kernels;
        let head = work.expansion.head();
        let NewEntries { position, tokens, .. } = work.entries;
        let chunks = tokens.div_ceil(MAX_QUERIES);
        let blocks = &*self.blocks;
        let all_softmaxes = SharedSlice::new(&mut self.softmaxes);
        workers.each_task(heads.len() * chunks, |task, workspace| {
            let own_head = task / chunks;
            let query_head = heads.start + own_head;
            let chunk = task % chunks * MAX_QUERIES..tokens.min((task % chunks + 1) * MAX_QUERIES);
            let last_end = position + chunk.end;
            if last_end <= segment.start {
                return;
            }
            let (queries, outputs) = workspace.split_at_mut(chunk.len() * head.key_width);
            let ends = &mut [0; MAX_QUERIES][..chunk.len()];
            for (row, token) in chunk.clone().enumerate() {
                let query = &work.queries[nth(token * work.heads + query_head, head.key_width)];
                queries[nth(row, head.key_width)].copy_from_slice(query);
                ends[row] = position + token + 1;
            }
            kernels.unary(Unary::Scale(work.scale), queries);
            let block_index = |position| own_head * SEGMENT_BLOCKS + (position - segment.start) / BLOCK;
            let attention = Attention {
                head,
                block_at: &|position| &blocks[nth(block_index(position), head.block_length())],
                positions: segment.start..segment.end.min(last_end),
                queries,
                ends,
                window: preheat_cpu::Window::ALL,
            };
            let mut softmaxes = [Softmax::EMPTY; MAX_QUERIES];
            kernels.attend(&attention, outputs, &mut softmaxes);

            for ((token, sums), new) in chunk.zip(outputs.chunks(head.padded_value_width())).zip(softmaxes) {
                // SAFETY: each head of each token is in one task.
                let cells = unsafe { work.output.cells(token, nth(query_head, head.value_width)) };
                // SAFETY: the same.
                let total = unsafe { &mut all_softmaxes.get_mut(nth(own_head * tokens + token, 1))[0] };
                if segment.start == 0 {
                    cells.fill(0.0);
                    *total = Softmax::EMPTY;
                }
                let largest = total.largest.max(new.largest);
                let old_share = (total.largest - largest).exp();
                let new_share = (new.largest - largest).exp();
                *total = Softmax { largest, sum: old_share * total.sum + new_share * new.sum };
                let divisor = if last_end <= segment.end { total.sum } else { 1.0 };
                kernels.unary(Unary::Scale(old_share / divisor), cells);
                kernels.add_scaled(cells, sums, new_share / divisor);
            }
        });
    }
}

/// The operands of one operation.
struct Work<'a> {
    heads: usize,
    scale: f32,
    /// It has no weights.
    expansion: Expansion<'a>,
    matrices: [Weights<'a>; 2],
    entries: NewEntries<'a>,
    cache: &'a [f16],
    queries: &'a [f32],
    output: Output<'a>,
}

impl Cpu {
    pub(super) fn run_expanded_attention(&mut self, op: &ExpandedAttention, run: &Run) {
        let (cache, CacheUnit::Page(shape, types)) = &mut self.caches[op.cache.cache.id] else {
            unreachable!("attention has a cache of pages");
        };
        let cache: &mut [f16] = bytemuck::cast_slice_mut(cache);
        let scratch = self.buffers.borrow();
        let keys = scratch.read(op.keys);
        let blocks = Blocks::new(*shape, *types, PageTable::new(op.cache.of(run).pages, &scratch));
        let entries = NewEntries { blocks, position: run.position, tokens: run.tokens, keys, values: keys };
        entries.append(&mut self.workers, SharedSlice::new(cache));

        let work = Work {
            heads: shape.heads,
            scale: op.scale,
            expansion: expansion_of(blocks.head, shape.heads, op.matrices.map(|matrix| matrix.shape)),
            matrices: op.matrices.map(|matrix| weights(matrix.shape, self.dense.bytes(matrix.id))),
            entries,
            cache,
            queries: scratch.read(op.queries),
            output: scratch.write(op.output),
        };
        let expander = &mut self.expander;
        for first in (0..work.heads).step_by(expander.heads_at_once) {
            let heads = first..work.heads.min(first + expander.heads_at_once);
            expander.load_weights(&mut self.workers, &work, &heads);
            for start in (0..run.end()).step_by(SEGMENT_BLOCKS * BLOCK) {
                let segment = start..run.end().min(start + SEGMENT_BLOCKS * BLOCK);
                expander.expand(&mut self.workers, &work, heads.len(), &segment);
                expander.attend(&mut self.workers, &work, &heads, &segment);
            }
        }

        let Head { key_width, value_width, .. } = work.expansion.head();
        let expanded = AttentionShape { key_width, value_width, ..*shape };
        self.attention.count_products(expanded, (run.position + 1..=run.end()).sum());
        let position_products = (work.expansion.nope_width + value_width) * shape.value_width;
        self.attention.products += (run.end() * shape.heads * position_products) as u64;
    }
}
