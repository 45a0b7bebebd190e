//! The KV caches on a card, and the launches of attention.

use super::driver::Address;
use super::kernels::{APPEND, ATTEND_8, ATTEND_16, AttendArguments, Cache, GROUP, MERGE, WARP};
use super::queue::Queue;
use super::{FEW_TOKENS, Space};
use crate::backend::{Attend, AttentionShape, KvCache};
use crate::ledger::Item;
use crate::settings::{CacheType, CacheTypes};

/// The queries of a block must fit in shared memory, and a value in four columns of each thread.
const MAX_KEY_WIDTH: usize = 576;
const MAX_VALUE_WIDTH: usize = 512;
const MAX_SEGMENTS: usize = 64;
/// The context of a few tokens is cut until there are so many blocks for each multiprocessor.
const BLOCKS_PER_MULTIPROCESSOR: usize = 4;

#[derive(Default)]
pub struct Attender {
    /// Keys and values, with offsets in the place of addresses.
    caches: Vec<[Cache; 2]>,
    partial_floats: usize,
    partials: u64,
}

impl Attender {
    pub fn add_cache(
        &mut self,
        space: &mut Space,
        shape: AttentionShape,
        types: CacheTypes,
        context: usize,
    ) -> KvCache {
        let capacity = context.next_multiple_of(WARP);
        let mut place = |width: usize, kind: CacheType, interleaved: bool| {
            let padded_width = width.next_multiple_of(if kind == CacheType::F16 { 8 } else { GROUP });
            let values = (capacity as u64).saturating_mul((shape.kv_heads * padded_width) as u64);
            let mut take = |bytes| space.take(Item::KvCache, bytes);
            let (codes, scales) = match kind {
                CacheType::F16 => (take(values.saturating_mul(2)), 0),
                CacheType::Q8_0 => (take(values), take(values / GROUP as u64 * 2)),
            };
            Cache {
                codes,
                scales,
                width: width as u32,
                padded_width: padded_width as u32,
                capacity: capacity as u32,
                interleaved: interleaved.into(),
            }
        };
        self.caches
            .push([place(shape.key_width, types.keys, true), place(shape.value_width, types.values, false)]);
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
        let context = self.caches.iter().map(|[keys, _]| keys.capacity as usize).max().unwrap_or(0);
        self.partials =
            space.floats(self.partial_floats * context.div_ceil(ATTEND_8.threads).min(MAX_SEGMENTS));
    }

    pub fn attend(&self, queue: &mut Queue, call: &Attend, [queries, keys, values, output]: [Address; 4]) {
        let AttentionShape { heads, kv_heads, .. } = call.shape;
        let [key_cache, value_cache] = self.caches[call.cache.id].map(|cache| Cache {
            codes: queue.slab + cache.codes,
            scales: if cache.scales == 0 { 0 } else { queue.slab + cache.scales },
            ..cache
        });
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
            key_cache,
            value_cache,
            partials: queue.slab + self.partials,
            heads: heads as u32,
            kv_heads: kv_heads as u32,
            unused: 0,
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
        let shared_bytes =
            block_rows * key_cache.padded_width.max(value_cache.padded_width) as usize * size_of::<f32>();
        queue.launch(kernel, [chunks, kv_heads, segments], shared_bytes, &arguments);
        if segments > 1 {
            queue.launch(MERGE, [tokens * heads, 1, 1], 0, &arguments);
        }
    }
}
