//! The layout of a page of a KV cache on a card, and the launches of attention.

mod ops;

use super::kernels::*;
use super::queue::Queue;
use super::{FEW_TOKENS, SlabLayout};
use crate::backend::gpu::driver::Address;
use crate::backend::{self, AttentionShape, EntryShape, PAGE};
use crate::settings::{CacheType, CacheTypes};

/// The queries of a block must fit in shared memory, and a value in four columns of each thread.
const MAX_KEY_WIDTH: usize = 576;
const MAX_VALUE_WIDTH: usize = 512;
const MAX_SEGMENTS: usize = 64;
const WIDEST_LOAD_BYTES: usize = 16;
/// The context of a few tokens is cut until there are so many blocks for each multiprocessor.
const BLOCKS_PER_MULTIPROCESSOR: usize = 4;

#[derive(Clone, Copy)]
pub struct PageLayout {
    shape: AttentionShape,
    pub keys: Cache,
    values: Cache,
    /// For sparse attention, the entries in a page. Otherwise it is 1.
    per_page: usize,
    pub bytes: usize,
}

impl PageLayout {
    pub fn new(shape: AttentionShape, types: CacheTypes) -> Self {
        Self::of_positions(shape, types, PAGE)
    }

    pub fn of_entries(EntryShape { shape, types, per_page }: EntryShape) -> Self {
        let entry = Self::of_positions(shape, types, 1);
        Self { per_page, bytes: per_page * entry.bytes, ..entry }
    }

    fn of_positions(shape: AttentionShape, types: CacheTypes, positions: usize) -> Self {
        let mut bytes = 0;
        let mut place = |width: usize, kind: CacheType, interleaved: bool| {
            let padded_width = width.next_multiple_of(if kind == CacheType::F16 { 8 } else { GROUP });
            let codes = bytes;
            let count = positions * shape.kv_heads * padded_width;
            bytes += kind.bytes_for(count).next_multiple_of(WIDEST_LOAD_BYTES);
            Cache {
                codes: codes as u64,
                scales: if kind == CacheType::F16 { 0 } else { (codes + count) as u64 },
                width: width as u32,
                padded_width: padded_width as u32,
                stored_width: padded_width as u32,
                interleaved: interleaved.into(),
            }
        };
        let keys = place(shape.key_width, types.keys, positions > 1);
        let values = match shape.values_in_keys {
            true => Cache {
                width: shape.value_width as u32,
                padded_width: shape.value_width.next_multiple_of(8) as u32,
                ..keys
            },
            false => place(shape.value_width, types.values, false),
        };
        Self { shape, keys, values, per_page: 1, bytes }
    }

    pub fn entries(&self, pages: Pages) -> Entries {
        Entries { pages, per_page: self.per_page as u32, entry_bytes: (self.bytes / self.per_page) as u32 }
    }

    /// Fills in the arguments that follow from the layout.
    fn complete(&self, call: AttendArguments) -> AttendArguments {
        AttendArguments {
            values: if self.shape.values_in_keys { 0 } else { call.values },
            key_cache: self.keys,
            value_cache: self.values,
            heads: self.shape.heads as u32,
            kv_heads: self.shape.kv_heads as u32,
            ..call
        }
    }

    pub fn append_entries(&self, queue: &mut Queue, call: AttendArguments) {
        queue.launch(
            APPEND_ENTRIES,
            [call.new_tokens as usize, self.shape.kv_heads, 1],
            0,
            &self.complete(call),
        );
    }

    /// A pool of `pages` at `start`, without page tables.
    pub fn pool(&self, start: Address, pages: usize) -> PagedCache {
        PagedCache {
            start,
            page_bytes: self.bytes as u32,
            pages: pages as u32,
            per_page: self.per_page as u32,
            entry_bytes: (self.bytes / self.per_page) as u32,
            ..Default::default()
        }
    }

    /// The pages of a cache at `start`, taken in turn.
    pub fn ring(&self, start: Address, count: usize) -> Pages {
        Pages { start, list: 0, page_bytes: self.bytes as u32, count: count as u32 }
    }
}

/// How attention is cut into thread blocks, and the scratch for the partial results of those.
#[derive(Clone, Copy, Default)]
pub struct AttentionPlan {
    partial_floats: usize,
    /// The pages of the largest cache.
    pages: usize,
    partials: u64,
}

impl AttentionPlan {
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

    pub fn commit(&mut self, space: &mut SlabLayout) {
        self.partials = space.floats(self.partial_floats * self.most_segments());
    }

    /// Launches dense attention. It fills in the arguments that follow from the layout and from how the work is cut.
    pub fn attend(&self, queue: &mut Queue, layout: &PageLayout, call: AttendArguments) {
        let AttentionShape { heads, kv_heads, .. } = layout.shape;
        let [tokens, new_tokens, length] =
            [call.tokens, call.new_tokens, call.length].map(|count| count as usize);
        let mut arguments =
            AttendArguments { appends: (new_tokens == 1 && tokens == 1).into(), ..layout.complete(call) };
        if arguments.appends == 0 {
            queue.launch(APPEND, [new_tokens, kv_heads, 1], 0, &arguments);
        }
        if tokens > 0 {
            let rows = tokens * heads / kv_heads;
            let kernel @ (_, block_rows) = if rows <= 8 { (ATTEND_8, 8) } else { (ATTEND_16, 16) };
            let start = (length - tokens + 1).saturating_sub(call.window as usize) / PAGE * PAGE;
            arguments.start = start as u32;
            self.launch(queue, kernel, rows.div_ceil(block_rows), length - start, arguments);
        }
    }

    /// Launches sparse attention, and fills in the same arguments.
    pub fn attend_sparse(
        &self,
        queue: &mut Queue,
        layout: &PageLayout,
        pattern: backend::SparsePattern,
        call: AttendArguments,
    ) {
        const BLOCK_ROWS: usize = 16;
        let tokens = call.tokens as usize;
        let length = call.length as usize;
        let longest = (length - tokens + 1..=length).map(|end| pattern.entries(end)).max().unwrap_or(0);
        let chunks = tokens * (layout.shape.heads / layout.shape.kv_heads).div_ceil(BLOCK_ROWS);
        let arguments =
            AttendArguments { pattern: pattern.into(), window: NO_WINDOW, ..layout.complete(call) };
        self.launch(queue, (ATTEND_SPARSE, BLOCK_ROWS), chunks, longest, arguments);
    }

    /// Cuts a context of `length` into segments for `chunks` runs of rows, and merges those after.
    fn launch(
        &self,
        queue: &mut Queue,
        (kernel, block_rows): (Kernel<AttendArguments>, usize),
        chunks: usize,
        length: usize,
        call: AttendArguments,
    ) {
        let [tokens, heads, kv_heads] = [call.tokens, call.heads, call.kv_heads].map(|count| count as usize);
        let wanted =
            (BLOCKS_PER_MULTIPROCESSOR * queue.card.facts.multiprocessors).div_ceil(chunks * kv_heads);
        let most_segments = if tokens <= FEW_TOKENS { wanted.min(self.most_segments()) } else { 1 };
        let segment_positions = length.div_ceil(most_segments).next_multiple_of(PAGE);
        let segments = length.div_ceil(segment_positions);
        let arguments = AttendArguments {
            partials: queue.slab + self.partials,
            segments: segments as u32,
            segment_positions: segment_positions as u32,
            ..call
        };
        let shared_bytes = block_rows
            * call.key_cache.padded_width.max(call.value_cache.padded_width) as usize
            * size_of::<f32>();
        queue.launch(kernel, [chunks, kv_heads, segments], shared_bytes, &arguments);
        if segments > 1 {
            queue.launch(MERGE, [tokens * heads, 1, 1], 0, &arguments);
        }
    }
}
