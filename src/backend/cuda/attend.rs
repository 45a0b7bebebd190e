//! The layout of a page of a KV cache on a card, and the launches of attention.

use super::driver::Address;
use super::kernels::{APPEND, ATTEND_8, ATTEND_16, AttendArguments, Cache, GROUP, MERGE, Pages};
use super::queue::Queue;
use super::{FEW_TOKENS, Space};
use crate::backend::{AttentionShape, PAGE};
use crate::settings::{CacheType, CacheTypes};

/// The queries of a block must fit in shared memory, and a value in four columns of each thread.
const MAX_KEY_WIDTH: usize = 576;
const MAX_VALUE_WIDTH: usize = 512;
const MAX_SEGMENTS: usize = 64;
/// The context of a few tokens is cut until there are so many blocks for each multiprocessor.
const BLOCKS_PER_MULTIPROCESSOR: usize = 4;

#[derive(Clone, Copy)]
pub struct PageLayout {
    shape: AttentionShape,
    keys: Cache,
    values: Cache,
    pub bytes: usize,
}

impl PageLayout {
    pub fn new(shape: AttentionShape, types: CacheTypes) -> Self {
        let mut bytes = 0;
        let mut place = |width: usize, kind: CacheType, interleaved: bool| {
            let padded_width = width.next_multiple_of(if kind == CacheType::F16 { 8 } else { GROUP });
            let (codes, count) = (bytes, PAGE * shape.kv_heads * padded_width);
            bytes += kind.bytes_for(count);
            Cache {
                codes: codes as u64,
                scales: if kind == CacheType::F16 { 0 } else { (codes + count) as u64 },
                width: width as u32,
                padded_width: padded_width as u32,
                stored_width: padded_width as u32,
                interleaved: interleaved.into(),
            }
        };
        let keys = place(shape.key_width, types.keys, true);
        let values = match shape.values_in_keys {
            true => Cache {
                width: shape.value_width as u32,
                padded_width: shape.value_width.next_multiple_of(8) as u32,
                ..keys
            },
            false => place(shape.value_width, types.values, false),
        };
        Self { shape, keys, values, bytes }
    }

    /// The pages of a cache at `start`, taken in turn.
    pub fn ring(&self, start: Address, count: usize) -> Pages {
        Pages { start, list: 0, page_bytes: self.bytes as u32, count: count as u32 }
    }
}

#[derive(Default)]
pub struct Attender {
    partial_floats: usize,
    /// Of the longest cache.
    pages: usize,
    partials: u64,
}

impl Attender {
    pub fn add_cache(&mut self, pages: usize) {
        self.pages = self.pages.max(pages);
    }

    /// Returns the limit that the shape exceeds, if any.
    pub fn reserve(&mut self, shape: AttentionShape, tokens: usize) -> Option<String> {
        self.partial_floats =
            self.partial_floats.max(tokens.min(FEW_TOKENS) * shape.heads * (2 + shape.value_width));
        (shape.key_width > MAX_KEY_WIDTH || shape.value_width > MAX_VALUE_WIDTH).then(|| {
            format!("heads with keys of up to {MAX_KEY_WIDTH} and values of up to {MAX_VALUE_WIDTH}")
        })
    }

    fn most_segments(&self) -> usize {
        self.pages.min(MAX_SEGMENTS)
    }

    pub fn commit(&mut self, space: &mut Space) {
        self.partials = space.floats(self.partial_floats * self.most_segments());
    }

    /// `call` lacks only what follows from the layout, and how the work is cut.
    pub fn attend(&self, queue: &mut Queue, layout: &PageLayout, call: AttendArguments) {
        let AttentionShape { heads, kv_heads, values_in_keys, .. } = layout.shape;
        let [tokens, new_tokens, length] =
            [call.tokens, call.new_tokens, call.length].map(|count| count as usize);
        let mut arguments = AttendArguments {
            values: if values_in_keys { 0 } else { call.values },
            key_cache: layout.keys,
            value_cache: layout.values,
            partials: queue.slab + self.partials,
            heads: heads as u32,
            kv_heads: kv_heads as u32,
            appends: (new_tokens == 1 && tokens == 1).into(),
            ..call
        };
        if arguments.appends == 0 {
            queue.launch(APPEND, [new_tokens, kv_heads, 1], 0, &arguments);
        }
        if tokens == 0 {
            return;
        }

        let rows = tokens * heads / kv_heads;
        let (kernel, block_rows) = if rows <= 8 { (ATTEND_8, 8) } else { (ATTEND_16, 16) };
        let chunks = rows.div_ceil(block_rows);
        let wanted =
            (BLOCKS_PER_MULTIPROCESSOR * queue.card.facts.multiprocessors).div_ceil(chunks * kv_heads);
        let most_segments = if tokens <= FEW_TOKENS { wanted.min(self.most_segments()) } else { 1 };
        let start = (length - tokens + 1).saturating_sub(call.window as usize) / PAGE * PAGE;
        let segment_positions = (length - start).div_ceil(most_segments).next_multiple_of(PAGE);
        let segments = (length - start).div_ceil(segment_positions);
        (arguments.start, arguments.segments, arguments.segment_positions) =
            (start as u32, segments as u32, segment_positions as u32);
        let shared_bytes =
            block_rows * layout.keys.padded_width.max(layout.values.padded_width) as usize * size_of::<f32>();
        queue.launch(kernel, [chunks, kv_heads, segments], shared_bytes, &arguments);
        if segments > 1 {
            queue.launch(MERGE, [tokens * heads, 1, 1], 0, &arguments);
        }
    }
}
