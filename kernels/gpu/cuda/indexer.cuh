// What comes before sparse attention: pooling blocks of positions, and the indexer's top-k selection among them.
// src/backend/sequence/compress.rs and sparse.rs describe both.
#pragma once
#include "cache.cuh"

// The radix select has one thread for each value of a byte.
constexpr int TOP_K_THREADS = 256;
// The heads whose products a thread keeps at once.
constexpr int HEAD_RUN = 8;

struct PoolArguments {
    // `gates` is null for a mean.
    const float *values, *gates, *biases;
    float* output;
    // `lead` is the rows before the first block.
    int stride, width, block_size, lead;
};

// The grid is blocks of positions by ranges of columns.
KERNEL(pool, PoolArguments, TOP_K_THREADS) {
    const PoolArguments& call = arguments;
    const int column = blockIdx.y * TOP_K_THREADS + threadIdx.x, second_half = call.stride - call.width;
    const int first = call.lead + blockIdx.x * call.block_size;
    if (column >= call.width) return;
    float largest = -3e38f, total = 0, sum = 0;
    for (int row = second_half ? max(first - call.block_size, 0) : first; row < first + call.block_size; row++) {
        const int own = column + (row < first ? 0 : second_half);
        const u64 at = (u64)row * call.stride + own;
        const float gate =
            call.gates ? call.gates[at] + call.biases[row % call.block_size * call.stride + own] : 0.0f;
        const float next = fmaxf(largest, gate), rescale = __expf(largest - next),
                    weight = __expf(gate - next);
        largest = next, total = total * rescale + weight, sum = sum * rescale + weight * call.values[at];
    }
    call.output[(u64)blockIdx.x * call.width + column] = sum / total;
}

struct TopKArguments {
    Entries keys;
    Cache key_cache;
    SparsePattern pattern;
    // `weights` may be null.
    const float *queries, *weights;
    float* scores;
    u32* selected;
    int heads, position, score_stride, unused;
};

// The grid is ranges of blocks of positions by tokens, and a thread scores one block of positions.
KERNEL(score_blocks, TopKArguments, TOP_K_THREADS) {
    const TopKArguments& call = arguments;
    const int token = blockIdx.y, end = call.position + token + 1, width = call.key_cache.width;
    const int block = blockIdx.x * TOP_K_THREADS + threadIdx.x;
    if (!call.pattern.needs_selection(end) || block >= end / call.pattern.block_size) return;
    u8* entry = call.keys.at(block);
    float score = 0;
    for (int first = token * call.heads, last = first + call.heads - 1; first <= last; first += HEAD_RUN) {
        float products[HEAD_RUN] = {};
        for (int column = 0; column < width; column += 8) {
            float key[8];
            call.key_cache.load<false>(key, entry, 0, 0, column);
#pragma unroll
            for (int head = 0; head < HEAD_RUN; head++) {
                const float4* query =
                    (const float4*)(call.queries + (u64)min(first + head, last) * width + column);
                const float4 a = __ldg(query), b = __ldg(query + 1);
                products[head] += a.x * key[0] + a.y * key[1] + a.z * key[2] + a.w * key[3] + b.x * key[4] +
                                  b.y * key[5] + b.z * key[6] + b.w * key[7];
            }
        }
#pragma unroll
        for (int head = 0; head < HEAD_RUN; head++) {
            if (first + head > last || products[head] < 0) continue;
            score += (call.weights ? call.weights[first + head] : 1.0f) * products[head];
        }
    }
    call.scores[(u64)token * call.score_stride + block] = score;
}

// A thread block takes one token. A radix select finds the k-th best score a byte at a time, and then each thread
// writes the selected indices of its own range of scores.
KERNEL(top_k_blocks, TopKArguments, TOP_K_THREADS) {
    __shared__ int counts[TOP_K_THREADS], tie_counts[TOP_K_THREADS];
    const TopKArguments& call = arguments;
    const int end = call.position + blockIdx.x + 1, blocks = end / call.pattern.block_size;
    if (!call.pattern.needs_selection(end)) return;
    const float* scores = call.scores + (u64)blockIdx.x * call.score_stride;
    const auto rank_of = [&](int block) {
        return (u32)flip_negative(__float_as_int(scores[block])) ^ 1u << 31;
    };
    u32 threshold = 0;
    int ties = call.pattern.top_k;
    for (int shift = 24; shift >= 0; shift -= 8) {
        counts[threadIdx.x] = 0;
        __syncthreads();
        for (int block = threadIdx.x; block < blocks; block += TOP_K_THREADS) {
            const u32 rank = rank_of(block);
            if ((rank ^ threshold) >> shift < 256) atomicAdd(&counts[rank >> shift & 255], 1);
        }
        __syncthreads();
        u32 digit = 255;
        while (counts[digit] < ties) ties -= counts[digit--];
        threshold |= digit << shift;
        __syncthreads();
    }

    const int run = divide_up(blocks, TOP_K_THREADS), first = threadIdx.x * run,
              last = min(first + run, blocks);
    int above = 0, tied = 0;
    for (int block = first; block < last; block++)
        above += rank_of(block) > threshold, tied += rank_of(block) == threshold;
    counts[threadIdx.x] = above, tie_counts[threadIdx.x] = tied;
    __syncthreads();
    if (first >= last) return;
    above = tied = 0;
    for (int thread = 0; thread < (int)threadIdx.x; thread++)
        above += counts[thread], tied += tie_counts[thread];
    u32* selected = call.selected + (u64)blockIdx.x * call.pattern.top_k + above + min(tied, ties);
    for (int block = first; block < last; block++) {
        if (rank_of(block) > threshold || (rank_of(block) == threshold && tied++ < ties)) *selected++ = block;
    }
}
