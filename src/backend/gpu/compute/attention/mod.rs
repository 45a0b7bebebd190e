//! How attention is divided among thread blocks. That depends on no position, so that its launch can be recorded.

mod layout;
mod ops;

pub use layout::PageLayout;

use super::kernels::*;
use super::queue::Queue;
use super::{FEW_TOKENS, SHORT_PASS_TOKENS, SlabLayout};
use crate::backend::gpu::driver::Address;
use crate::backend::{AttentionShape, PAGE};
use crate::ledger::Item;
use crate::settings::CacheTypes;

/// The queries of a block must fit in shared memory, and its outputs in registers.
const MAX_KEY_WIDTH: usize = 576;
const MAX_VALUE_WIDTH: usize = 512;
/// The same limits for a tile of 64 rows.
const TALL_TILE_WIDTHS: [u32; 2] = [256, 128];
/// Segments are joined twelve at a time, in two rounds.
const MAX_SEGMENTS: usize = 12 * 12;
const SHORTEST_SEGMENT: usize = 64;
/// The context is cut until there are so many blocks for each multiprocessor.
const BLOCKS_PER_MULTIPROCESSOR: usize = 2;
/// The most partial results. That is enough to fill the largest card with tiles of 64 rows.
const MAX_PARTIALS: usize = 320 * 64;

/// The scratch for the partial results of segments.
#[derive(Clone, Copy, Default)]
pub struct AttentionPlan {
    /// The query heads of a short pass, and the widest values.
    rows: usize,
    value_width: usize,
    /// The caches, and the most work that one token has with one position in any of them.
    caches: usize,
    position_work: usize,
    /// The pages of the largest cache.
    pages: usize,
    partials: u64,
    /// Bidirectional attention stores a batch's keys and values in a pool that all layers share. This is its size in
    /// bytes until it is committed, and then its offset.
    batch_pool: u64,
}

impl AttentionPlan {
    pub fn add_cache(&mut self, pages: usize) {
        self.caches += 1;
        self.pages = self.pages.max(pages);
    }

    /// Returns the limit that the shape exceeds, if any.
    pub fn reserve(&mut self, shape: AttentionShape, tokens: usize) -> Option<String> {
        self.rows = self.rows.max(tokens.min(SHORT_PASS_TOKENS) * shape.heads);
        self.value_width = self.value_width.max(shape.value_width);
        self.position_work = self.position_work.max(shape.heads * (shape.key_width + shape.value_width));
        (shape.key_width > MAX_KEY_WIDTH || shape.value_width > MAX_VALUE_WIDTH).then(|| {
            format!("heads with keys of up to {MAX_KEY_WIDTH} and values of up to {MAX_VALUE_WIDTH}")
        })
    }

    /// The same for bidirectional attention.
    pub fn reserve_bidirectional(&mut self, shape: AttentionShape, tokens: usize) -> Option<String> {
        let pages = tokens.div_ceil(PAGE);
        let page_bytes = PageLayout::new(shape, CacheTypes::default()).bytes;
        self.batch_pool = self.batch_pool.max((pages * page_bytes) as u64);
        self.add_cache(pages);
        self.reserve(shape, tokens)
    }

    /// An upper bound on the work of all layers together, for tokens that each see up to `depth` positions.
    pub fn pass_work(&self, tokens: usize, depth: usize) -> u64 {
        (self.caches * self.position_work) as u64 * tokens as u64 * depth as u64
    }

    fn most_segments(&self) -> usize {
        self.pages.saturating_mul(PAGE / SHORTEST_SEGMENT).min(MAX_SEGMENTS)
    }

    fn most_partials(&self) -> usize {
        (self.rows * self.most_segments()).min(MAX_PARTIALS)
    }

    pub fn commit(&mut self, space: &mut SlabLayout) {
        self.partials = space.floats(self.most_partials() * (2 + self.value_width));
        self.batch_pool = space.take(Item::Scratch, self.batch_pool);
    }

    /// Stores the keys and the values of a whole batch, and has each token attend to all of its run. `call` has the
    /// queries, the output, the batch, its tokens and the scale.
    pub fn attend_bidirectionally(
        &self,
        queue: &mut Queue,
        shape: AttentionShape,
        [keys, values]: [Address; 2],
        call: AttendArguments,
    ) {
        let tokens = call.tokens as usize;
        let layout = PageLayout::new(shape, CacheTypes::default());
        let cache = layout.pool(queue.address(self.batch_pool), tokens.div_ceil(PAGE));
        let append = AppendArguments {
            keys,
            values,
            batch: call.batch,
            cache,
            is_bidirectional: 1,
            ..Default::default()
        };
        queue.append(&layout.for_append(append), tokens);
        let call = layout.for_attention(AttendArguments { cache, is_bidirectional: 1, ..call });
        self.attend_in_parts(queue, call, tokens);
    }

    /// As [`attend`](Self::attend), in as many launches as a watchdog calls for. No token sees more than `positions`.
    pub fn attend_in_parts(&self, queue: &mut Queue, call: AttendArguments, positions: usize) {
        let tokens = call.tokens as usize;
        let query_floats = u64::from(call.heads * call.key_cache.width);
        let output_floats = u64::from(call.heads * call.value_cache.width);
        let token_work = (query_floats + output_floats) * positions as u64;
        let selections = if call.pattern.by_kv_head == 0 { 1 } else { call.kv_heads };
        // Decode is recorded, so its launches may not depend on the position.
        let most_tokens = queue.most_per_launch(token_work).max(FEW_TOKENS);
        for first in (0..tokens).step_by(most_tokens) {
            let count = most_tokens.min(tokens - first);
            let skip = |start: Address, row_words: u64| match start {
                0 => 0,
                _ => start + first as u64 * row_words * size_of::<u32>() as u64,
            };
            let part = AttendArguments {
                queries: skip(call.queries, query_floats),
                output: skip(call.output, output_floats),
                selected: skip(call.selected, u64::from(call.pattern.top_k) * u64::from(selections)),
                first_token: call.first_token + first as u32,
                tokens: count as u32,
                ..call
            };
            queue.make_room_for(count as u64 * token_work);
            self.attend(queue, part);
        }
    }

    /// Launches attention once. `call` lacks only what follows from how the work is divided.
    pub fn attend(&self, queue: &mut Queue, call: AttendArguments) {
        let [tokens, heads, kv_heads] = [call.tokens, call.heads, call.kv_heads].map(|count| count as usize);
        let sharing = heads / kv_heads;
        // A tile has rows of only one run, and in sparse attention of only one token.
        let runs = if call.is_sparse == 0 { tokens.min(call.batch.count as usize) } else { tokens };
        let (kernel, tile_rows, shared_bytes) = choose_kernel(queue, &call, tokens.div_ceil(runs) * sharing);
        let mut tiles = tokens * sharing.div_ceil(tile_rows);
        if call.is_sparse == 0 {
            tiles = tiles.min((tokens * sharing).div_ceil(tile_rows) + runs - 1);
        }

        let blocks = tiles * kv_heads;
        let wanted = (BLOCKS_PER_MULTIPROCESSOR * queue.multiprocessors()).div_ceil(blocks);
        let room = (self.most_partials() / (tokens * heads)).min(COUNTERS / blocks);
        let segments = wanted.min(self.most_segments()).min(room).max(1);
        let arguments =
            AttendArguments { partials: queue.address(self.partials), counters: queue.slab, ..call };
        queue.launch(kernel, [tiles, kv_heads, segments], shared_bytes, &arguments);
    }
}

/// The kernel for runs of so many rows, with the rows of its tiles and the shared memory for their queries.
fn choose_kernel(
    queue: &Queue,
    call: &AttendArguments,
    run_rows: usize,
) -> (Kernel<AttendArguments>, usize, usize) {
    let [key_width, value_width] = [call.key_cache.padded_width, call.value_cache.padded_width];
    if !(queue.tensor_cores && queue.card.has(ATTEND_TENSOR_16)) {
        let row_bytes = key_width.max(value_width) as usize * size_of::<f32>();
        let is_tall = run_rows > 8 && 16 * row_bytes <= queue.card.facts.shared_bytes;
        let (kernel, rows) = if is_tall { (ATTEND_PLAIN_16, 16) } else { (ATTEND_PLAIN_8, 8) };
        return (kernel, rows, rows * row_bytes);
    }
    let (kernel, rows) = match run_rows {
        ..=16 => (ATTEND_TENSOR_16, 16),
        33.. if key_width <= TALL_TILE_WIDTHS[0] && value_width <= TALL_TILE_WIDTHS[1] => {
            (ATTEND_TENSOR_64, 64)
        }
        _ => (ATTEND_TENSOR_32, 32),
    };
    // A row of queries is an odd multiple of 32 halves.
    let row_halves = (key_width.div_ceil(32) | 1) as usize * 32;
    (kernel, rows, rows * row_halves * size_of::<u16>())
}

impl Queue {
    /// Stores the keys and values of so many tokens. Each head has a warp.
    pub fn append(&mut self, arguments: &AppendArguments, tokens: usize) {
        let blocks = (arguments.kv_heads as usize).div_ceil(APPEND.threads / WARP);
        self.launch(APPEND, [tokens, blocks, 1], 0, arguments);
    }

    /// Gives each of `rows` its Hadamard transform, in place.
    pub fn hadamard(&mut self, rows: [HadamardRows; 3]) {
        let floats = rows.iter().filter(|rows| rows.order > 1).map(|rows| rows.floats as usize).max();
        if let Some(floats @ 1..) = floats {
            let blocks = floats.div_ceil(CacheTypes::MAX_HADAMARD_WIDTH);
            self.launch(HADAMARD, [blocks, rows.len(), 1], 0, &HadamardArguments { rows });
        }
    }

    pub fn rope(&mut self, arguments: &RopeArguments, tokens: usize) {
        let heads = (arguments.heads[0].count + arguments.heads[1].count) as usize;
        self.launch(ROPE, [tokens, heads.div_ceil(ROPE.threads / WARP), 1], 0, arguments);
    }
}
