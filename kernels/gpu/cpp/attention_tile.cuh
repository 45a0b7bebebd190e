// How attention is divided among blocks, for all sequences of a batch in one launch.
//
// A block takes one KV head, a *tile* of rows (a token's query head each) that share it, and a *segment* of
// the context, and so reads each key and value once for all those rows. The grid is tiles by KV heads by
// segments. It depends on no position: a block finds its own share from the batch, and returns at once if it
// has none. The blocks that finish last join the segments.
//
// In sparse attention, the rows of a tile are of one token, and its context is the KV entries that it attends
// to: first the local ones, and then those of its blocks of positions.
#pragma once
#include "cache.cuh"

constexpr int ATTEND_THREADS = 128, ATTEND_WARPS = ATTEND_THREADS / WARP;
// Stands for minus infinity, from which nothing could be subtracted.
constexpr float NO_SCORE = -3e38f;
// So many segments are joined at once, in up to two rounds.
constexpr int JOINED_SEGMENTS = 12;

struct AttendArguments {
    // `sinks` is null if there are none.
    const float *queries, *sinks;
    float* output;
    BatchView batch;
    // `blocks` is for sparse attention, as are `pattern` and `selected`, which has `pattern.top_k` for each
    // token, or for each of its KV heads.
    PagedCache cache, blocks;
    Cache key_cache, value_cache;
    SparsePattern pattern;
    const u32* selected;
    // For each row and segment: the largest score, the sum of the weights, and the undivided output.
    float* partials;
    u32* counters;
    int heads, kv_heads;
    // The positions that a token sees.
    int window, is_sparse;
    // The batch's tokens that have the queries.
    int first_token, tokens;
    float scale;
    // Whether each token sees its whole run, in a cache that has the batch's tokens in the order of their
    // rows.
    int is_bidirectional;
    // Whether the window does not slide, but starts at a multiple of its length.
    int is_chunked, unused;
};

struct AttentionTile {
    const AttendArguments& call;
    RunPlace run;
    // Rows are counted over the query heads that share this KV head, token by token.
    int sharing, first_row, rows;
    // This block's part of the context, and the number of blocks that have one.
    int start, end, segments;

    // Returns whether the block has work. Segments start at multiples of `round`.
    INLINE bool find(int tile_rows, int round) {
        sharing = call.heads / call.kv_heads;
        // The last rows see the most positions, so they start first.
        if (!find_rows(tile_rows, gridDim.x - 1 - blockIdx.x)) return false;
        const int first = call.is_sparse ? 0 : max(window_start(end_of(0)), 0) / round * round;
        const int last = end_of(rows - 1),
                  length = divide_up(divide_up(last - first, gridDim.z), round) * round;
        segments = divide_up(last - first, length);
        start = first + blockIdx.z * length;
        end = min(start + length, last);
        return start < last;
    }

    INLINE bool find_rows(int tile_rows, int tile) {
        if (call.is_sparse) {
            const int token_tiles = divide_up(sharing, tile_rows), token = tile / token_tiles;
            run = call.batch.run_of(call.first_token + token);
            first_row = token * sharing + tile % token_tiles * tile_rows;
            rows = min(tile_rows, (token + 1) * sharing - first_row);
            return true;
        }
        for (u32 index = 0; index < call.batch.count; index++) {
            run = call.batch.runs[index];
            const int run_start = (int)run.first_row - call.first_token;
            const int first = max(run_start, 0) * sharing,
                      last = min(run_start + (int)run.tokens, call.tokens) * sharing;
            first_row = first + tile * tile_rows;
            rows = min(tile_rows, last - first_row);
            if (rows > 0) return true;
            tile -= divide_up(max(last - first, 0), tile_rows);
        }
        return false;
    }

    INLINE int token_of(int row) const { return (first_row + row) / sharing; }
    INLINE int length_of(int row) const { return run.position_of(call.first_token + token_of(row)) + 1; }

    // The end of what a row attends to.
    INLINE int end_of(int row) const {
        if (call.is_bidirectional) return run.first_row + run.tokens;
        return call.is_sparse ? call.pattern.entries(length_of(0)) : length_of(row);
    }

    // The first position that a row with this end sees. It may be negative.
    INLINE int window_start(int end) const {
        if (call.is_chunked) return (end - 1) / call.window * call.window;
        return end - (call.is_bidirectional ? (int)run.tokens : call.window);
    }

    // A row's index among the query heads of all tokens.
    INLINE u64 head_of(int row) const {
        return (u64)token_of(row) * call.heads + blockIdx.y * sharing + (first_row + row) % sharing;
    }

    // A row's query times the scale, with zeros beyond the rows and the columns.
    INLINE float query(int row, int column) const {
        const int width = call.key_cache.width;
        return row < rows && column < width ? call.queries[head_of(row) * width + column] * call.scale : 0.0f;
    }

    INLINE u8* entry_at(int index) const {
        const SparsePattern& pattern = call.pattern;
        const int length = length_of(0), entry = index - pattern.local_entries(length);
        if (entry < 0) return call.cache.of(run).at(length + entry);
        if (!pattern.needs_selection(length)) return call.blocks.of(run).at(entry);
        const int selection = pattern.by_kv_head ? token_of(0) * call.kv_heads + blockIdx.y : token_of(0);
        const int block = call.selected[(u64)selection * pattern.top_k + entry / pattern.block_entries];
        return call.blocks.of(run).at(block * pattern.block_entries + entry % pattern.block_entries);
    }

    // The positions or entries that a block takes at once, and how `Cache` finds each. Positions lie in one
    // page.
    struct Round {
        u8 *page, **entries;
        int first;

        INLINE u8* memory(int index) const { return entries ? entries[index] : page; }
        INLINE int kv_head() const { return entries ? 0 : blockIdx.y; }
        INLINE int position(int index) const { return entries ? blockIdx.y : first % PAGE + index; }
    };

    // The whole block calls it. `entries` is shared memory for the addresses of a round's entries.
    INLINE Round round_from(int first, int count, u8** entries) const {
        if (!call.is_sparse) return {call.cache.of(run).pages.at(first), nullptr, first};
        __syncthreads();
        if ((int)threadIdx.x < count) entries[threadIdx.x] = entry_at(first + threadIdx.x);
        __syncthreads();
        return {nullptr, entries, first};
    }

    INLINE float* partial(int row, int segment) const {
        return call.partials + (head_of(row) * gridDim.z + segment) * (2 + call.value_cache.width);
    }

    struct Destination {
        float* values;
        float factor;
    };

    // Where a row's undivided output goes: divided to the output if it is complete, and else into a segment's
    // partial result. `notes` is true for one of the threads that ask.
    INLINE Destination destination(int row, bool is_complete, int segment, float largest, float sum,
                                   bool notes) const {
        if (is_complete) {
            const float sink = call.sinks ? __expf(call.sinks[head_of(row) % call.heads] - largest) : 0.0f;
            return {call.output + head_of(row) * call.value_cache.width, 1.0f / (sum + sink)};
        }
        float* result = partial(row, segment);
        if (notes) result[0] = largest, result[1] = sum;
        return {result + 2, 1.0f};
    }

    // A warp joins `count` of a row's partial results, `stride` segments apart, into the first of them.
    INLINE void join_row(int row, int first, int count, int stride, bool is_complete) const {
        constexpr int BATCH = 4;
        const int width = call.value_cache.width, step = stride * (2 + width);
        const float* partials = partial(row, first);
        const bool has_one = lane_index() < count;
        const float own_largest = has_one ? __ldcg(partials + lane_index() * step) : NO_SCORE;
        const float largest = reduce_lanes(own_largest, [](float a, float b) { return fmaxf(a, b); });
        const float share = has_one ? __expf(own_largest - largest) : 0.0f;
        const float sum = warp_sum(has_one ? share * __ldcg(partials + lane_index() * step + 1) : 0.0f);
        const Destination to = destination(row, is_complete, first, largest, sum, lane_index() == 0);
        for (int base = 0; base < width; base += BATCH * WARP) {
            float sums[BATCH] = {};
#pragma unroll 4
            for (int i = 0; i < count; i++) {
                const float weight = __shfl_sync(ALL_LANES, share, i);
#pragma unroll
                for (int j = 0; j < BATCH; j++) {
                    const int column = base + j * WARP + lane_index();
                    if (column < width) sums[j] += weight * __ldcg(partials + i * step + 2 + column);
                }
            }
#pragma unroll
            for (int j = 0; j < BATCH; j++) {
                const int column = base + j * WARP + lane_index();
                if (column < width) to.values[column] = sums[j] * to.factor;
            }
        }
    }

    // The whole block calls it, after it has stored its own results.
    INLINE void join_segments() const {
        // A tile has as many counters as segments, which is enough for the groups of both rounds.
        u32* counters = call.counters + (blockIdx.x * gridDim.y + blockIdx.y) * gridDim.z;
        int index = blockIdx.z, stride = 1;
        for (int count = segments; count > 1; count = divide_up(count, JOINED_SEGMENTS)) {
            const int group = index / JOINED_SEGMENTS,
                      members = min(JOINED_SEGMENTS, count - group * JOINED_SEGMENTS);
            if (!is_last_block(counters + group, members)) return;
            for (int row = warp_index(); row < rows; row += ATTEND_WARPS) {
                join_row(row, group * JOINED_SEGMENTS * stride, members, stride, count <= JOINED_SEGMENTS);
            }
            counters += divide_up(count, JOINED_SEGMENTS);
            index = group;
            stride *= JOINED_SEGMENTS;
        }
    }
};
