// RoPE, storing keys and values, and attention in tiles, so that its scratch does not grow with the context.
#pragma once
#include "attention_plain.cuh"
#include "rope.cuh"
#ifdef NARROW_FRAGMENTS
#include "attention_tensor.cuh"
#endif

constexpr int HEAD_THREADS = 256, HEAD_WARPS = HEAD_THREADS / WARP;

struct AppendArguments {
    // `values` is null where they are the start of the keys.
    const float *keys, *values;
    BatchView batch;
    PagedCache cache;
    Cache key_cache, value_cache;
    // The batch's token that the first keys belong to.
    int first_token, kv_heads, is_sparse;
    // For bidirectional attention, the cache holds only this batch, and a token's row is its position there.
    int is_bidirectional;

    // A warp stores one head of one token.
    INLINE void store(int token, int kv_head) const {
        const RunPlace run = batch.run_of(first_token + token);
        const int position = is_bidirectional ? token : run.position_of(first_token + token);
        u8* memory = is_sparse ? cache.of(run).at(position) : cache.of(run).pages.at(position);
        const int outer = is_sparse ? 0 : kv_head, inner = is_sparse ? kv_head : position % PAGE;
        const u64 head = (u64)token * kv_heads + kv_head;
        key_cache.store(memory, outer, inner, keys + head * key_cache.width);
        if (values) value_cache.store(memory, outer, inner, values + head * value_cache.width);
    }
};

// For this and the next, the grid is tokens by runs of heads, and a warp takes one head.
KERNEL(append, AppendArguments, HEAD_THREADS) {
    const int kv_head = blockIdx.y * HEAD_WARPS + warp_index();
    if (kv_head < arguments.kv_heads) arguments.store(blockIdx.x, kv_head);
}

struct RopeArguments {
    // The queries and the keys.
    RopeHeads heads[2];
    Rotation rotation;
    // If it has keys, they are the second heads, and are stored once they are rotated.
    AppendArguments append;
};

KERNEL(rope, RopeArguments, HEAD_THREADS) {
    int index = blockIdx.y * HEAD_WARPS + warp_index();
    const bool is_key = index >= arguments.heads[0].count;
    if (is_key) index -= arguments.heads[0].count;
    const RopeHeads& heads = arguments.heads[is_key];
    if (index >= heads.count) return;
    arguments.rotation.apply(heads, (u64)blockIdx.x * heads.count + index, blockIdx.x);
    if (is_key && arguments.append.keys) arguments.append.store(blockIdx.x, index);
}

// A block takes so many floats, which is a multiple of every order.
constexpr int HADAMARD_FLOATS = 512, HADAMARD_THREADS = 128;

// Each run of `order` floats is transformed in place. That is a power of two, and 0 or 1 for none.
struct HadamardRows {
    float* values;
    int floats, order;
};

struct HadamardArguments {
    HadamardRows rows[3];
};

// The grid is runs of floats by `rows`.
KERNEL(hadamard, HadamardArguments, HADAMARD_THREADS) {
    __shared__ float run[HADAMARD_FLOATS];
    // An index that is not a constant would make old cards copy the arguments to local memory.
    HadamardRows rows = arguments.rows[0];
    if (blockIdx.y == 1) rows = arguments.rows[1];
    if (blockIdx.y == 2) rows = arguments.rows[2];
    const int first = blockIdx.x * HADAMARD_FLOATS, count = min(HADAMARD_FLOATS, rows.floats - first);
    if (rows.order <= 1 || count <= 0) return;
    const float scale = rsqrtf((float)rows.order);
    for (int i = threadIdx.x; i < count; i += HADAMARD_THREADS) run[i] = rows.values[first + i] * scale;
    __syncthreads();
    for (int distance = 1; distance < rows.order; distance *= 2) {
        for (int pair = threadIdx.x; pair < count / 2; pair += HADAMARD_THREADS) {
            const int i = pair + (pair & -distance);
            const float a = run[i], b = run[i + distance];
            run[i] = a + b, run[i + distance] = a - b;
        }
        __syncthreads();
    }
    for (int i = threadIdx.x; i < count; i += HADAMARD_THREADS) rows.values[first + i] = run[i];
}

#ifdef NARROW_FRAGMENTS
// Each is named after the rows of its tiles. The one with 64 takes keys of up to 256 and values of up to 128.
KERNEL(attend_tensor_16, AttendArguments, ATTEND_THREADS) { attend_on_tensor_cores<1, 4>(arguments); }
KERNEL(attend_tensor_32, AttendArguments, ATTEND_THREADS) { attend_on_tensor_cores<2, 4>(arguments); }
KERNEL(attend_tensor_64, AttendArguments, ATTEND_THREADS) { attend_on_tensor_cores<4, 1>(arguments); }
#endif
KERNEL(attend_plain_8, AttendArguments, ATTEND_THREADS) { attend_plainly<8>(arguments); }
KERNEL(attend_plain_16, AttendArguments, ATTEND_THREADS) { attend_plainly<16>(arguments); }
