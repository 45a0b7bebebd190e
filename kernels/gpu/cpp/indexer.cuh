// What comes before sparse attention: pooling blocks of positions, and the indexer's top-k selection among
// them. src/backend/sequence/compress.rs and sparse.rs describe both.
#pragma once
#include "cache.cuh"
#include "history.cuh"
#include "rope.cuh"

// The radix select has one thread for each value of a byte.
constexpr int TOP_K_THREADS = 256;
// The heads whose products a thread keeps at once.
constexpr int HEAD_RUN = 8;

struct CompressArguments {
    BatchView batch;
    // Without rings, a block is one position and the keys are there already. Without gates, a key is a mean.
    History values, gates;
    const float* biases;
    // It has a row for each token. The angles have one for each block that the batch completes.
    RopeHeads keys;
    Rotation rotation;
    PagedCache cache;
    Cache key_cache;
    int block_size, unused;

    // One column of the block that starts at position `first`.
    INLINE float pool(const RunPlace& run, int first, int column) const {
        const int second_half = values.width - keys.width;
        float largest = -3e38f, total = 0, sum = 0;
        for (int position = second_half ? max(first - block_size, 0) : first; position < first + block_size;
             position++) {
            const int own = column + (position < first ? 0 : second_half);
            const float gate =
                gates.rows ? gates.at(run, position)[own] + biases[position % block_size * values.width + own]
                           : 0.0f;
            const float next = fmaxf(largest, gate), rescale = __expf(largest - next),
                        weight = __expf(gate - next);
            largest = next;
            total = total * rescale + weight;
            sum = sum * rescale + weight * values.at(run, position)[own];
        }
        return sum / total;
    }
};

// A thread block takes one token, and has work only if that completes a block of positions.
KERNEL(compress, CompressArguments, TOP_K_THREADS) {
    const CompressArguments& call = arguments;
    const RunPlace run = call.batch.run_of(blockIdx.x);
    const int position = run.position_of(blockIdx.x), size = call.block_size, block = position / size;
    if ((position + 1) % size != 0) return;
    float* key = call.keys.values + (u64)blockIdx.x * call.keys.width;
    for (int column = threadIdx.x; call.values.rings && column < call.keys.width; column += TOP_K_THREADS) {
        key[column] = call.pool(run, block * size, column);
    }
    __syncthreads();
    if (warp_index() > 0) return;
    int earlier_blocks = block - run.position / size;
    for (const RunPlace* other = call.batch.runs; other->first_row < run.first_row; other++) {
        earlier_blocks += (other->position + other->tokens) / size - other->position / size;
    }
    call.rotation.apply(call.keys, blockIdx.x, earlier_blocks);
    call.key_cache.store(call.cache.of(run).at(block), 0, 0, key);
}

struct TopKArguments {
    BatchView batch;
    PagedCache keys;
    Cache key_cache;
    SparsePattern pattern;
    // `weights` may be null.
    const float *queries, *weights;
    float* scores;
    u32* selected;
    // `first_token` is the batch's token that has the first queries.
    int heads, first_token, score_stride, unused;

    // The length of a token's context.
    INLINE int end_of(int token) const {
        return batch.run_of(first_token + token).position_of(first_token + token) + 1;
    }
};

INLINE float score_block(const TopKArguments& call, int token, u8* entry) {
    const int width = call.key_cache.width;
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
    return score;
}

// The grid's y is tokens. Along its x, the threads stride over the blocks of positions.
KERNEL(score_blocks, TopKArguments, TOP_K_THREADS) {
    const TopKArguments& call = arguments;
    const int token = blockIdx.y, end = call.end_of(token), blocks = end / call.pattern.block_size;
    if (!call.pattern.needs_selection(end)) return;
    const Entries keys = call.keys.of(call.batch.run_of(call.first_token + token));
    for (int block = blockIdx.x * TOP_K_THREADS + threadIdx.x; block < blocks;
         block += gridDim.x * TOP_K_THREADS) {
        call.scores[(u64)token * call.score_stride + block] = score_block(call, token, keys.at(block));
    }
}

// A thread block takes one token. A radix select finds the k-th best score a byte at a time, and then each
// thread writes the selected indices of its own range of scores.
KERNEL(top_k_blocks, TopKArguments, TOP_K_THREADS) {
    __shared__ int counts[TOP_K_THREADS], tie_counts[TOP_K_THREADS];
    const TopKArguments& call = arguments;
    const int end = call.end_of(blockIdx.x), blocks = end / call.pattern.block_size;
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
