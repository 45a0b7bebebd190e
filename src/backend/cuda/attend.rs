//! The KV caches on a card, and the launches of attention.

use super::driver::Address;
use super::kernels::{APPEND, ATTEND_8, ATTEND_16, AttendArguments, MERGE, WARP};
use super::queue::Queue;
use super::{FEW_TOKENS, Space};
use crate::backend::{Attend, AttentionShape, KvCache};
use crate::ledger::Item;

/// The queries of a block must fit in shared memory, and a value in four columns of each thread.
const MAX_KEY_WIDTH: usize = 576;
const MAX_VALUE_WIDTH: usize = 512;
const MAX_SEGMENTS: usize = 64;
/// The context of a few tokens is cut until there are so many blocks for each multiprocessor.
const BLOCKS_PER_MULTIPROCESSOR: usize = 4;

struct Cache {
    keys: u64,
    values: u64,
    capacity: usize,
}

#[derive(Default)]
pub struct Attender {
    caches: Vec<Cache>,
    partial_floats: usize,
    partials: u64,
}

fn padded(width: usize) -> usize {
    width.next_multiple_of(8)
}

impl Attender {
    pub fn add_cache(&mut self, space: &mut Space, shape: AttentionShape, context: usize) -> KvCache {
        let capacity = context.next_multiple_of(WARP);
        let [keys, values] = [shape.key_width, shape.value_width].map(|width| {
            space.take(
                Item::KvCache,
                (capacity as u64).saturating_mul((shape.kv_heads * padded(width) * size_of::<u16>()) as u64),
            )
        });
        self.caches.push(Cache { keys, values, capacity });
        KvCache { id: self.caches.len() - 1 }
    }

    /// Returns the limit that the shape exceeds, if any.
    pub fn reserve(&mut self, shape: AttentionShape, tokens: usize) -> Option<String> {
        self.partial_floats =
            self.partial_floats.max(tokens.min(FEW_TOKENS) * shape.heads * (2 + shape.value_width));
        (shape.key_width > MAX_KEY_WIDTH || shape.value_width > MAX_VALUE_WIDTH).then(|| {
            format!("heads with keys of up to {MAX_KEY_WIDTH} and values of up to {MAX_VALUE_WIDTH}")
        })
    }

    pub fn commit(&mut self, space: &mut Space) {
        let context = self.caches.iter().map(|cache| cache.capacity).max().unwrap_or(0);
        self.partials =
            space.floats(self.partial_floats * context.div_ceil(ATTEND_8.threads).min(MAX_SEGMENTS));
    }

    pub fn attend(&self, queue: &mut Queue, call: &Attend, [queries, keys, values, output]: [Address; 4]) {
        let (AttentionShape { heads, kv_heads, key_width, value_width }, cache) =
            (call.shape, &self.caches[call.cache.id]);
        let (tokens, new_tokens) = (call.queries.count, call.keys.count);
        let (length, rows) = (call.position + new_tokens, tokens * heads / kv_heads);
        let (kernel, block_rows) = if rows <= 8 { (ATTEND_8, 8) } else { (ATTEND_16, 16) };
        let chunks = rows.div_ceil(block_rows);
        let wanted =
            (BLOCKS_PER_MULTIPROCESSOR * queue.card.facts.multiprocessors).div_ceil(chunks * kv_heads);
        let most_segments = if tokens <= FEW_TOKENS { wanted.min(MAX_SEGMENTS) } else { 1 };
        let segment_positions = length.div_ceil(most_segments).next_multiple_of(kernel.threads);
        let segments = length.div_ceil(segment_positions);

        let arguments = AttendArguments {
            queries,
            keys,
            values,
            output,
            key_cache: queue.slab + cache.keys,
            value_cache: queue.slab + cache.values,
            partials: queue.slab + self.partials,
            heads: heads as u32,
            kv_heads: kv_heads as u32,
            key_width: key_width as u32,
            value_width: value_width as u32,
            capacity: cache.capacity as u32,
            length: length as u32,
            new_tokens: new_tokens as u32,
            tokens: tokens as u32,
            segments: segments as u32,
            segment_positions: segment_positions as u32,
            scale: call.scale,
            appends: (new_tokens == 1).into(),
        };
        if new_tokens > 1 {
            queue.launch(APPEND, [new_tokens, kv_heads, 1], 0, &arguments);
        }
        let shared_bytes = block_rows * padded(key_width.max(value_width)) * size_of::<f32>();
        queue.launch(kernel, [chunks, kv_heads, segments], shared_bytes, &arguments);
        if segments > 1 {
            queue.launch(MERGE, [tokens * heads, 1, 1], 0, &arguments);
        }
    }
}
