// What comes before sparse attention, as src/backend/picking.rs describes it: pooling, and picking blocks.
#pragma once
#include "cache.cuh"

// One for each value of a byte.
constexpr int PICK_THREADS = 256;
// The heads whose products a thread keeps at once.
constexpr int HEAD_RUN = 8;

struct PoolArguments {
    // `gates` is null for a mean.
    const float *values, *gates, *biases;
    float* output;
    // `lead` is the rows before the first block.
    int stride, width, ratio, lead;
};

// The grid is blocks by runs of columns.
KERNEL(pool, PoolArguments, PICK_THREADS) {
    const PoolArguments& call = arguments;
    const int column = blockIdx.y * PICK_THREADS + threadIdx.x, second_half = call.stride - call.width;
    const int first = call.lead + blockIdx.x * call.ratio;
    if (column >= call.width) return;
    float largest = -3e38f, total = 0, sum = 0;
    for (int row = second_half ? max(first - call.ratio, 0) : first; row < first + call.ratio; row++) {
        const int own = column + (row < first ? 0 : second_half);
        const u64 at = (u64)row * call.stride + own;
        const float gate =
            call.gates ? call.gates[at] + call.biases[row % call.ratio * call.stride + own] : 0.0f;
        const float next = fmaxf(largest, gate), rescale = __expf(largest - next),
                    weight = __expf(gate - next);
        largest = next, total = total * rescale + weight, sum = sum * rescale + weight * call.values[at];
    }
    call.output[(u64)blockIdx.x * call.width + column] = sum / total;
}

struct PickArguments {
    Lines keys;
    Cache key_cache;
    Sight sight;
    // `weights` may be null.
    const float *queries, *weights;
    float* merits;
    u32* picks;
    int heads, position, merit_stride, unused;
};

// The grid is runs of blocks by tokens, and a thread takes one block.
KERNEL(score_blocks, PickArguments, PICK_THREADS) {
    const PickArguments& call = arguments;
    const int token = blockIdx.y, end = call.position + token + 1, width = call.key_cache.width;
    const int block = blockIdx.x * PICK_THREADS + threadIdx.x;
    if (!call.sight.must_pick(end) || block >= end / call.sight.ratio) return;
    u8* line = call.keys.at(block);
    float merit = 0;
    for (int first = token * call.heads, last = first + call.heads - 1; first <= last; first += HEAD_RUN) {
        float products[HEAD_RUN] = {};
        for (int column = 0; column < width; column += 8) {
            float key[8];
            call.key_cache.load<false>(key, line, 0, 0, column);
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
            merit += (call.weights ? call.weights[first + head] : 1.0f) * products[head];
        }
    }
    call.merits[(u64)token * call.merit_stride + block] = merit;
}

// A block takes one token. It finds the rank of the last pick a byte at a time, and then each thread writes
// the picks of its own run of merits.
KERNEL(pick_blocks, PickArguments, PICK_THREADS) {
    __shared__ int counts[PICK_THREADS], tie_counts[PICK_THREADS];
    const PickArguments& call = arguments;
    const int end = call.position + blockIdx.x + 1, blocks = end / call.sight.ratio;
    if (!call.sight.must_pick(end)) return;
    const float* merits = call.merits + (u64)blockIdx.x * call.merit_stride;
    const auto rank_of = [&](int block) {
        return (u32)flip_negative(__float_as_int(merits[block])) ^ 1u << 31;
    };
    u32 bar = 0;
    int ties = call.sight.most;
    for (int shift = 24; shift >= 0; shift -= 8) {
        counts[threadIdx.x] = 0;
        __syncthreads();
        for (int block = threadIdx.x; block < blocks; block += PICK_THREADS) {
            const u32 rank = rank_of(block);
            if ((rank ^ bar) >> shift < 256) atomicAdd(&counts[rank >> shift & 255], 1);
        }
        __syncthreads();
        u32 digit = 255;
        while (counts[digit] < ties) ties -= counts[digit--];
        bar |= digit << shift;
        __syncthreads();
    }

    const int run = divide_up(blocks, PICK_THREADS), first = threadIdx.x * run,
              last = min(first + run, blocks);
    int above = 0, tied = 0;
    for (int block = first; block < last; block++)
        above += rank_of(block) > bar, tied += rank_of(block) == bar;
    counts[threadIdx.x] = above, tie_counts[threadIdx.x] = tied;
    __syncthreads();
    if (first >= last) return;
    above = tied = 0;
    for (int thread = 0; thread < (int)threadIdx.x; thread++)
        above += counts[thread], tied += tie_counts[thread];
    u32* pick = call.picks + (u64)blockIdx.x * call.sight.most + above + min(tied, ties);
    for (int block = first; block < last; block++) {
        if (rank_of(block) > bar || (rank_of(block) == bar && tied++ < ties)) *pick++ = block;
    }
}
