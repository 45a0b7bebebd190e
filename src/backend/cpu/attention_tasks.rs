//! Cuts dense or sparse attention into tasks for all threads, and merges their results. Its scratch does not grow with
//! the context.

use std::ops::Range;

use super::attention::head_of;
use super::buffers::Output;
use super::pool::{SharedSlice, nth};
use super::workers::Workers;
use crate::backend::AttentionShape;
use crate::backend::sequence::MAX_ATTENDING;
use crate::error::Result;
use crate::ledger::{Block, Item, Ledger};
use crate::settings::CacheTypes;
use preheat_cpu::attention::{BLOCK, MAX_QUERIES, Softmax};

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
    /// The products that it has been asked for so far.
    pub products: u64,
}

const SOFTMAX_FLOATS: usize = size_of::<Softmax>() / size_of::<f32>();

/// The query rows of consecutive tokens, and where their outputs go.
#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub tokens: usize,
    pub queries: &'a [f32],
    /// The row of the output that the first token has.
    pub first_output: usize,
    pub split: Split,
}

/// What the jobs of one operation have in common.
#[derive(Clone, Copy)]
pub struct Layer<'a> {
    pub shape: AttentionShape,
    pub scale: f32,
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
    /// That of a job without tokens.
    pub const NONE: Self = Self { segments: 1, segment_length: 0, tokens_per_task: 1 };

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
    pub job: usize,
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
        let rows = tokens.min(SPLIT_TOKENS) * shape.heads;
        self.partial_floats = self.partial_floats.max(rows * MAX_SEGMENTS * partial_width(shape));
        MAX_QUERIES * (shape.key_width + padded_value_width(shape))
    }

    pub fn commit(&mut self, ledger: &mut Ledger) -> Result<()> {
        self.partials = ledger.allocate(Item::Scratch, self.partial_floats)?;
        Ok(())
    }

    /// `positions` is the sum over the tokens of how many each attends to.
    pub fn count_products(&mut self, shape: AttentionShape, positions: usize) {
        self.products += (positions * shape.heads * (shape.key_width + shape.value_width)) as u64;
    }

    /// Runs the jobs, as many at once as there is room for their segments' results.
    ///
    /// `attend` writes a task's undivided outputs and its softmaxes, and gets the rest of its thread's workspace.
    pub fn run(
        &mut self,
        workers: &mut Workers,
        layer: Layer,
        jobs: &[Job],
        attend: impl Fn(Task, &mut [f32], &mut [Softmax], &mut [f32]) + Sync,
    ) {
        let task_rows = task_rows(workers, layer.shape, jobs);
        let room = self.partials.len() / partial_width(layer.shape);
        let mut first_job = 0;
        while first_job < jobs.len() {
            let mut starts = [Start::default(); MAX_ATTENDING + 1];
            let mut count = 0;
            for job in &jobs[first_job..] {
                let merged_rows = if job.split.segments > 1 { job.tokens * layer.shape.heads } else { 0 };
                let start = starts[count];
                let end = Start {
                    task: start.task + job.tasks(layer.shape, task_rows),
                    merged_row: start.merged_row + merged_rows,
                    partial: start.partial + merged_rows * job.split.segments,
                };
                if count > 0 && end.partial > room {
                    break;
                }
                count += 1;
                starts[count] = end;
            }
            let round = Round { layer, first_job, jobs, starts: &starts[..=count], task_rows };
            round.attend(workers, &mut self.partials, &attend);
            round.merge(workers, &self.partials);
            first_job += count;
        }
    }
}

/// The floats of one query row's result for one segment.
fn partial_width(shape: AttentionShape) -> usize {
    SOFTMAX_FLOATS + padded_value_width(shape)
}

/// The floats of one query row's output, as the kernel writes it.
fn padded_value_width(shape: AttentionShape) -> usize {
    head_of(shape, CacheTypes::default()).padded_value_width()
}

/// The most query rows in a task. They are fewer than the kernel takes if threads would otherwise have no task.
pub fn task_rows(workers: &Workers, shape: AttentionShape, jobs: &[Job]) -> usize {
    let rows: usize = jobs.iter().map(|job| job.tokens * shape.heads * job.split.segments).sum();
    (rows / workers.pool.active_threads()).clamp(1, MAX_QUERIES)
}

impl Job<'_> {
    /// Into how many chunks the rows of `tokens_per_task` tokens for one KV head are cut.
    fn chunks(&self, shape: AttentionShape, task_rows: usize) -> usize {
        (self.split.tokens_per_task * (shape.heads / shape.kv_heads)).div_ceil(task_rows)
    }

    fn tasks(&self, shape: AttentionShape, task_rows: usize) -> usize {
        let Split { segments, tokens_per_task, .. } = self.split;
        shape.kv_heads * (self.tokens / tokens_per_task) * self.chunks(shape, task_rows) * segments
    }
}

/// What the jobs before one have: tasks, query rows whose segments are merged, and results of segments.
#[derive(Clone, Copy, Default)]
struct Start {
    task: usize,
    merged_row: usize,
    partial: usize,
}

/// Jobs that run at once.
struct Round<'a> {
    layer: Layer<'a>,
    jobs: &'a [Job<'a>],
    first_job: usize,
    /// For each of the round's jobs, and then for its end.
    starts: &'a [Start],
    task_rows: usize,
}

impl Round<'_> {
    /// The index and the start of the job that has `item`, among those that `first_item` counts.
    fn job_with(&self, item: usize, first_item: impl Fn(&Start) -> usize) -> (usize, Start) {
        let index = self.starts.partition_point(|start| first_item(start) <= item) - 1;
        (self.first_job + index, self.starts[index])
    }

    fn sink_weight(&self, head: usize, largest: f32) -> f32 {
        self.layer.sinks.map_or(0.0, |sinks| (sinks[head] - largest).exp())
    }

    fn attend(
        &self,
        workers: &mut Workers,
        partials: &mut [f32],
        attend: impl Fn(Task, &mut [f32], &mut [Softmax], &mut [f32]) + Sync,
    ) {
        let Layer { shape, scale, output, .. } = self.layer;
        let AttentionShape { heads, kv_heads, key_width, value_width, .. } = shape;
        let group_size = heads / kv_heads;
        let partial_width = partial_width(shape);
        let padded_width = padded_value_width(shape);
        let partials = SharedSlice::new(partials);

        workers.each_task(self.starts[self.starts.len() - 1].task, |task, workspace| {
            let (job, start) = self.job_with(task, |start| start.task);
            let Job { tokens, queries, first_output, split } = self.jobs[job];
            let Split { segments, segment_length, tokens_per_task } = split;
            let run_chunks = self.jobs[job].chunks(shape, self.task_rows);
            let chunks = tokens / tokens_per_task * run_chunks;
            let task = task - start.task;
            let kv_head = task / segments / chunks;
            let chunk = task / segments % chunks;
            let segment = task % segments;
            // The token and the head of each query row of this task.
            let rows = nth(chunk / run_chunks, tokens_per_task * group_size)
                .skip(chunk % run_chunks * self.task_rows);
            let rows = rows
                .take(self.task_rows)
                .map(|row| (row / group_size, kv_head * group_size + row % group_size));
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
            let task = Task { job, kv_head, segment: nth(segment, segment_length), tokens, queries };
            attend(task, outputs, &mut softmaxes, rest);

            for (((token, query_head), sums), softmax) in
                rows.zip(outputs.chunks(padded_width)).zip(softmaxes)
            {
                if segments == 1 {
                    // SAFETY: each head of each token is in one task.
                    let cells = unsafe { output.cells(first_output + token, nth(query_head, value_width)) };
                    let factor = (softmax.sum + self.sink_weight(query_head, softmax.largest)).recip();
                    cells.iter_mut().zip(sums).for_each(|(cell, sum)| *cell = sum * factor);
                } else {
                    let index = start.partial + (token * heads + query_head) * segments + segment;
                    // SAFETY: each segment of each head of each token is in one task.
                    let partial = unsafe { partials.get_mut(nth(index, partial_width)) };
                    partial[..SOFTMAX_FLOATS].copy_from_slice(&[softmax.largest, softmax.sum]);
                    partial[SOFTMAX_FLOATS..].copy_from_slice(sums);
                }
            }
        });
    }

    fn merge(&self, workers: &mut Workers, partials: &[f32]) {
        let AttentionShape { heads, value_width, .. } = self.layer.shape;
        let kernels = workers.kernels;
        let partial_width = partial_width(self.layer.shape);
        let end = self.starts[self.starts.len() - 1];
        let row_floats = end.partial * partial_width / end.merged_row.max(1);
        workers.each_index(end.merged_row, row_floats, |row| {
            let (job, start) = self.job_with(row, |start| start.merged_row);
            let Job { first_output, split: Split { segments, .. }, .. } = self.jobs[job];
            let row = row - start.merged_row;
            let partials = &partials[start.partial * partial_width..][nth(row, segments * partial_width)];
            let partials = partials.chunks(partial_width);
            let largest = partials.clone().fold(f32::MIN, |largest, partial| largest.max(partial[0]));
            let mut shares = [0.0; MAX_SEGMENTS];
            let mut sum = 0.0;
            for (share, partial) in shares.iter_mut().zip(partials.clone()) {
                *share = (partial[0] - largest).exp();
                sum += *share * partial[1];
            }
            sum += self.sink_weight(row % heads, largest);
            // SAFETY: each head of each token is in one task.
            let cells =
                unsafe { self.layer.output.cells(first_output + row / heads, nth(row % heads, value_width)) };
            cells.fill(0.0);
            for (partial, share) in partials.zip(shares) {
                kernels.add_scaled(cells, &partial[SOFTMAX_FLOATS..], share / sum);
            }
        });
    }
}
