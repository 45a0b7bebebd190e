// Causal attention in tiles, so that its scratch does not grow with the context.
//
// A block takes one KV head, some *rows* (a token's query head each) that share it, and a segment of the
// context, and so reads each key and value once for all those rows. For each page of 128 positions, a thread
// scores one position, a warp updates a row's softmax, and a thread adds up four columns of the values. With
// few tokens, the context is cut into segments to fill the card, and `merge` joins them.
//
// With SPARSE, the rows of a block are of one token, and its context is the KV entries that it attends to:
// first the local ones, and then those of its blocks of positions.
#pragma once
#include "cache.cuh"
#include "rope.cuh"

constexpr int ATTEND_THREADS = PAGE;
// Stands for minus infinity, from which nothing could be subtracted.
constexpr float NO_SCORE = -3e38f;

struct AttendArguments {
    // `values` is null where they are the start of the keys, and `sinks` if there are none.
    const float *queries, *keys, *values, *sinks;
    float* output;
    Pages pages;
    Cache key_cache, value_cache;
    // For sparse attention, in place of `pages`. `selected` has a row of `pattern.top_k` for each token.
    Entries local, blocks;
    SparsePattern pattern;
    const u32* selected;
    // For each row and segment: the largest score, the sum of the weights, and the undivided output.
    float* partials;
    int heads, kv_heads;
    // The positions in the cache, with the new ones.
    int length;
    // The positions that a token sees, and the start of the first page that any does.
    int window, start, unused;
    // The last `new_tokens` positions are in `keys` and `values`, and the last `tokens` have queries.
    int new_tokens, tokens;
    int segments, segment_positions;
    float scale;
    // Whether `attend` stores the one new position itself, to save a launch.
    int appends;
};

INLINE void store_token(const AttendArguments& call, int kv_head, int token) {
    const int position = call.length - call.new_tokens + token;
    const u64 head = (u64)token * call.kv_heads + kv_head;
    u8* page = call.pages.at(position);
    call.key_cache.store(page, kv_head, position % PAGE, call.keys + head * call.key_cache.width);
    if (!call.values) return;
    call.value_cache.store(page, kv_head, position % PAGE, call.values + head * call.value_cache.width);
}

// What its head's sink adds to the sum of a row's weights.
INLINE float sink_weight(const AttendArguments& call, u32 row, float largest) {
    return call.sinks ? __expf(call.sinks[row % call.heads] - largest) : 0.0f;
}

// The grid is new tokens by KV heads.
KERNEL(append, AttendArguments, ATTEND_THREADS) { store_token(arguments, blockIdx.y, blockIdx.x); }

// The same for the entries of sparse attention, which go to `local`.
KERNEL(append_entries, AttendArguments, ATTEND_THREADS) {
    const AttendArguments& call = arguments;
    const u64 head = (u64)blockIdx.x * call.kv_heads + blockIdx.y;
    u8* entry = call.local.at(call.length - call.new_tokens + blockIdx.x);
    call.key_cache.store(entry, 0, blockIdx.y, call.keys + head * call.key_cache.width);
    if (call.values) call.value_cache.store(entry, 0, blockIdx.y, call.values + head * call.value_cache.width);
}

template <int ROWS, bool SPARSE> struct Attention {
    struct Shared {
        // Scores, and then weights. The padding spreads a row over the banks.
        __align__(16) float weights[ATTEND_THREADS][ROWS + 4];
        float largest[ROWS], sums[ROWS], rescales[ROWS];
        u8* entry_addresses[SPARSE ? ATTEND_THREADS : 1];
    };

    const AttendArguments& call;
    Shared& shared;
    // The rows' scaled queries, and at the end their outputs.
    float* shared_rows;
    int kv_head, sharing, first_row, rows;

    INLINE int token_of(int row) const { return (first_row + row) / sharing; }
    INLINE int position_of(int row) const { return call.length - call.tokens + token_of(row); }

    INLINE int end_of(int row) const {
        return SPARSE ? call.pattern.entries(position_of(0) + 1) : position_of(row) + 1;
    }

    INLINE u8* entry_at(int index) const {
        const SparsePattern& pattern = call.pattern;
        const int end = position_of(0) + 1, entry = index - pattern.local_entries(end);
        if (entry < 0) return call.local.at(end + entry);
        if (!pattern.needs_selection(end)) return call.blocks.at(entry);
        const int block = call.selected[(u64)token_of(0) * pattern.top_k + entry / pattern.block_entries];
        return call.blocks.at(block * pattern.block_entries + entry % pattern.block_entries);
    }

    // Loads values of the `index`th position of this round.
    template <bool Q8, int COUNT>
    INLINE void load(const Cache& cache, float (&values)[COUNT], u8* page, int index, int column) const {
        if constexpr (SPARSE) cache.load<Q8>(values, shared.entry_addresses[index], 0, kv_head, column);
        else cache.load<Q8>(values, page, kv_head, index, column);
    }

    // A row's index among the query heads of all tokens.
    INLINE u64 head_of(int row) const {
        return (u64)token_of(row) * call.heads + kv_head * sharing + (first_row + row) % sharing;
    }

    INLINE void load_queries() const {
        const int width = call.key_cache.padded_width;
        for (int row = warp_index(); row < ROWS; row += ATTEND_THREADS / WARP) {
            for (int i = lane_index(); i < width; i += WARP) {
                const bool is_real = row < rows && i < call.key_cache.width;
                shared_rows[row * width + i] =
                    is_real ? call.queries[head_of(row) * call.key_cache.width + i] * call.scale : 0.0f;
            }
            if (lane_index() == 0) shared.largest[row] = NO_SCORE, shared.sums[row] = 0;
        }
    }

    template <bool Q8> INLINE void score(u8* page) const {
        const int width = call.key_cache.padded_width;
        float scores[ROWS] = {};
#pragma unroll 4
        for (int i = 0; i < width / 8; i++) {
            float k[8];
            load<Q8>(call.key_cache, k, page, threadIdx.x, 8 * i);
#pragma unroll
            for (int row = 0; row < ROWS; row++) {
                const float4* query = (const float4*)(shared_rows + row * width) + 2 * i;
                const float4 a = query[0], b = query[1];
                const float q[8] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
#pragma unroll
                for (int j = 0; j < 8; j++) scores[row] += q[j] * k[j];
            }
        }
#pragma unroll
        for (int row = 0; row < ROWS; row++) shared.weights[threadIdx.x][row] = scores[row];
    }

    // Turns a row's scores for `count` positions from `start` into weights.
    INLINE void softmax(int row, int start, int count) const {
        const int visible = row < rows ? min(count, end_of(row) - start) : 0;
        const int passed = end_of(row) - start - call.window;
        const float before = shared.largest[row];
        float largest = before, sum = 0;
        for (int i = lane_index(); i < visible; i += WARP) {
            if (i >= passed) largest = fmaxf(largest, shared.weights[i][row]);
        }
        largest = reduce_lanes(largest, [](float a, float b) { return fmaxf(a, b); });
        for (int i = lane_index(); i < count; i += WARP) {
            sum += shared.weights[i][row] =
                i >= passed && i < visible ? __expf(shared.weights[i][row] - largest) : 0.0f;
        }
        sum = warp_sum(sum);
        if (lane_index() != 0) return;
        shared.rescales[row] = __expf(before - largest);
        shared.sums[row] = shared.sums[row] * shared.rescales[row] + sum;
        shared.largest[row] = largest;
    }

    template <bool Q8> INLINE void add_value(float (&outputs)[ROWS][4], u8* page, int i, int column) const {
        float value[4];
        load<Q8>(call.value_cache, value, page, i, column);
#pragma unroll
        for (int row = 0; row < ROWS; row += 4) {
            const float4 four = *(const float4*)&shared.weights[i][row];
            const float weights[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
            for (int j = 0; j < 16; j++) outputs[row + j / 4][j % 4] += weights[j / 4] * value[j % 4];
        }
    }

    INLINE void store_outputs() const {
        const int width = call.value_cache.width;
        for (int row = warp_index(); row < rows; row += ATTEND_THREADS / WARP) {
            float* out = call.output + head_of(row) * width;
            float factor = 1.0f / (shared.sums[row] + sink_weight(call, head_of(row), shared.largest[row]));
            if (call.segments > 1) {
                float* partial = call.partials + (head_of(row) * call.segments + blockIdx.z) * (2 + width);
                if (lane_index() == 0) partial[0] = shared.largest[row], partial[1] = shared.sums[row];
                out = partial + 2, factor = 1;
            }
            for (int i = lane_index(); i < width; i += WARP)
                out[i] = shared_rows[row * call.value_cache.padded_width + i] * factor;
        }
    }

    INLINE void run() const {
        const int first = call.start + blockIdx.z * call.segment_positions,
                  width = call.value_cache.padded_width;
        const int end = min(first + call.segment_positions, end_of(rows - 1));
        // Threads beyond one for each four columns take other positions, as further *slices*.
        const int slices = min(ATTEND_THREADS / (width / 4), 8);
        const int slice = threadIdx.x / (width / 4), column = threadIdx.x % (width / 4) * 4;
        if (call.appends && end == call.length) store_token(call, kv_head, 0);
        load_queries();
        __syncthreads();

        float outputs[ROWS][4] = {};
        for (int start = first; start < end; start += ATTEND_THREADS) {
            const int count = min(ATTEND_THREADS, end - start);
            u8* page = SPARSE ? nullptr : call.pages.at(start);
            if (SPARSE && (int)threadIdx.x < count) shared.entry_addresses[threadIdx.x] = entry_at(start + threadIdx.x);
            if ((int)threadIdx.x < count) call.key_cache.scales ? score<true>(page) : score<false>(page);
            __syncthreads();
            for (int row = warp_index(); row < ROWS; row += ATTEND_THREADS / WARP) softmax(row, start, count);
            __syncthreads();
#pragma unroll
            for (int j = 0; j < ROWS * 4; j++) outputs[j / 4][j % 4] *= shared.rescales[j / 4];
            if (slice < slices && call.value_cache.scales) {
#pragma unroll 2
                for (int i = slice; i < count; i += slices) add_value<true>(outputs, page, i, column);
            } else if (slice < slices) {
#pragma unroll 4
                for (int i = slice; i < count; i += slices) add_value<false>(outputs, page, i, column);
            }
            __syncthreads();
        }
        for (int adding_slice = 0; adding_slice < slices; adding_slice++) {
            if (adding_slice == slice) {
#pragma unroll
                for (int j = 0; j < ROWS * 4; j++) {
                    float& sum = shared_rows[j / 4 * width + column + j % 4];
                    sum = (adding_slice == 0 ? 0.0f : sum) + outputs[j / 4][j % 4];
                }
            }
            __syncthreads();
        }
        store_outputs();
    }
};

// The grid is runs of rows by KV heads by segments. The last rows see the most positions, so they start
// first.
template <int ROWS, bool SPARSE> INLINE void attend(const AttendArguments& call) {
    __shared__ typename Attention<ROWS, SPARSE>::Shared shared;
    const int sharing = call.heads / call.kv_heads, index = gridDim.x - 1 - blockIdx.x;
    // The rows that may be in one block.
    const int together = SPARSE ? sharing : call.tokens * sharing, runs = divide_up(together, ROWS);
    const int first_row = index / runs * together + index % runs * ROWS;
    const int rows = min(ROWS, together - index % runs * ROWS);
    Attention<ROWS, SPARSE>{call, shared, (float*)dynamic_shared(), (int)blockIdx.y, sharing, first_row, rows}
        .run();
}

KERNEL(attend_8, AttendArguments, ATTEND_THREADS) { attend<8, false>(arguments); }
KERNEL(attend_16, AttendArguments, ATTEND_THREADS) { attend<16, false>(arguments); }
KERNEL(attend_sparse, AttendArguments, ATTEND_THREADS) { attend<16, true>(arguments); }

// Joins the segments of one row in each block.
KERNEL(merge, AttendArguments, ATTEND_THREADS) {
    __shared__ float shares[ATTEND_THREADS];
    const int width = arguments.value_cache.width, stride = 2 + width, segments = arguments.segments;
    const float* partials = arguments.partials + (u64)blockIdx.x * segments * stride;
    if (warp_index() == 0) {
        float largest = NO_SCORE, sum = 0;
        for (int i = lane_index(); i < segments; i += WARP) largest = fmaxf(largest, partials[i * stride]);
        largest = reduce_lanes(largest, [](float a, float b) { return fmaxf(a, b); });
        for (int i = lane_index(); i < segments; i += WARP) {
            shares[i] = __expf(partials[i * stride] - largest);
            sum += shares[i] * partials[i * stride + 1];
        }
        sum = warp_sum(sum) + sink_weight(arguments, blockIdx.x, largest);
        for (int i = lane_index(); i < segments; i += WARP) shares[i] /= sum;
    }
    __syncthreads();
    for (int column = threadIdx.x; column < width; column += ATTEND_THREADS) {
        float sum = 0;
#pragma unroll 8
        for (int i = 0; i < segments; i++) sum += shares[i] * partials[i * stride + 2 + column];
        arguments.output[(u64)blockIdx.x * width + column] = sum;
    }
}
