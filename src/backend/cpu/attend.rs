//! The KV caches, and attention over all threads. Its scratch does not grow with the context.

use half::f16;

use super::buffers::Output;
use super::crew::Crew;
use super::kernels::attention::{Attention, BLOCK, Head, MAX_QUERIES, Softmax};
use super::team::{Parts, nth};
use crate::backend::{Attend, AttentionShape, KvCache};
use crate::error::Result;
use crate::ledger::{Block, Item, Ledger};
use crate::settings::CacheTypes;

/// So few tokens do not make enough tasks, so their context is cut into segments, which are merged after.
const SPLIT_TOKENS: usize = 4;
const MAX_SEGMENTS: usize = 16;
const MIN_SEGMENT_POSITIONS: usize = 4 * BLOCK;

#[derive(Default)]
pub struct Attender {
    /// Blocks of positions, one after another, so that memory is touched only as the context fills. Within
    /// one, the heads follow each other.
    caches: Vec<(Block<f16>, Head)>,
    /// For each query row and segment: its softmax, then its undivided output.
    partials: Block<f32>,
    partial_floats: usize,
}

const SOFTMAX_FLOATS: usize = size_of::<Softmax>() / size_of::<f32>();

fn head_of(shape: AttentionShape, types: CacheTypes) -> Head {
    Head { key_width: shape.key_width, value_width: shape.value_width, types }
}

impl Attender {
    pub fn add_cache(
        &mut self,
        ledger: &mut Ledger,
        shape: AttentionShape,
        types: CacheTypes,
        context: usize,
    ) -> Result<KvCache> {
        let head = head_of(shape, types);
        let length = context.div_ceil(BLOCK).saturating_mul(shape.kv_heads * head.block_length());
        self.caches.push((ledger.allocate(Item::KvCache, length)?, head));
        Ok(KvCache { id: self.caches.len() - 1 })
    }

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

    pub fn append(&mut self, crew: &mut Crew, call: &Attend, keys: &[f32], values: &[f32]) {
        let (head, kv_heads, tokens) = (self.caches[call.cache.id].1, call.shape.kv_heads, call.keys.count);
        let cache = Parts::new(&mut self.caches[call.cache.id].0);
        crew.each_index(kv_heads, tokens * (head.key_width + head.value_width), |kv_head| {
            for token in 0..tokens {
                let (position, row) = (call.position + token, token * kv_heads + kv_head);
                // SAFETY: each head goes to one task.
                let block =
                    unsafe { cache.get_mut(nth(position / BLOCK * kv_heads + kv_head, head.block_length())) };
                head.store(
                    block,
                    position,
                    &keys[nth(row, head.key_width)],
                    &values[nth(row, head.value_width)],
                );
            }
        });
    }

    pub fn attend(&mut self, crew: &mut Crew, call: &Attend, queries: &[f32], output: Output) {
        let AttentionShape { heads, kv_heads, key_width, value_width } = call.shape;
        let (kernels, head, tokens) = (crew.kernels, self.caches[call.cache.id].1, call.queries.count);
        let (sharing, padded_width) = (heads / kv_heads, head.padded_value_width());
        let length = call.position + call.keys.count;
        let segment_positions = match tokens <= SPLIT_TOKENS {
            true => length.div_ceil(MAX_SEGMENTS).next_multiple_of(BLOCK).max(MIN_SEGMENT_POSITIONS),
            false => length,
        };
        let (segments, chunks) =
            (length.div_ceil(segment_positions), (tokens * sharing).div_ceil(MAX_QUERIES));
        let (cache, partials) = (&*self.caches[call.cache.id].0, Parts::new(&mut self.partials));
        let partial_width = SOFTMAX_FLOATS + padded_width;

        crew.each_task(kv_heads * chunks * segments, |task, workspace| {
            let (kv_head, chunk, segment) =
                (task / segments / chunks, task / segments % chunks, task % segments);
            // The token and the head of each query row of this task.
            let rows = (chunk * MAX_QUERIES..tokens * sharing).take(MAX_QUERIES);
            let rows = rows.map(|row| (row / sharing, kv_head * sharing + row % sharing));
            let (scaled, outputs) = workspace.split_at_mut(MAX_QUERIES * key_width);
            let (mut ends, mut softmaxes) = ([0; MAX_QUERIES], [Softmax::EMPTY; MAX_QUERIES]);
            for (row, (token, query_head)) in rows.clone().enumerate() {
                let query = &queries[nth(token * heads + query_head, key_width)];
                scaled[nth(row, key_width)]
                    .iter_mut()
                    .zip(query)
                    .for_each(|(to, from)| *to = from * call.scale);
                ends[row] = length - tokens + token + 1;
            }
            let ends = &ends[..rows.len()];
            let work = Attention {
                head,
                cache: &cache[kv_head * head.block_length()..],
                block_stride: kv_heads * head.block_length(),
                positions: segment * segment_positions
                    ..ends[ends.len() - 1].min((segment + 1) * segment_positions),
                queries: scaled,
                ends,
            };
            kernels.attend(&work, outputs, &mut softmaxes);

            for (((token, query_head), sums), softmax) in
                rows.zip(outputs.chunks(padded_width)).zip(softmaxes)
            {
                if segments == 1 {
                    // SAFETY: each head of each token is in one task.
                    let cells = unsafe { output.cells(token, nth(query_head, value_width)) };
                    let factor = softmax.sum.recip();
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
            crew.each_index(tokens * heads, segments * partial_width, |row| {
                let partials = partials[nth(row, segments * partial_width)].chunks(partial_width);
                let largest = partials.clone().fold(f32::MIN, |largest, partial| largest.max(partial[0]));
                let share = |partial: &[f32]| (partial[0] - largest).exp();
                let sum: f32 = partials.clone().map(|partial| share(partial) * partial[1]).sum();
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
