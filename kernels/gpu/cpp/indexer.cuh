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
    // Without rings, the keys are there already. Without gates, a key is a mean.
    History values, gates;
    const float* biases;
    // It has a row for each token. The angles have one for each block that the batch completes.
    RopeHeads keys;
    Rotation rotation;
    // If it starts at null, the keys are not stored.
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
    if (call.cache.start) call.key_cache.store(call.cache.of(run).at(block), 0, 0, key);
}

// The blocks that one token selects among, numbered in the order of their positions: those in the groups that
// an earlier selection has kept, and then those after all groups.
struct Candidates {
    int count;
    const u32* groups;
    // The blocks in a group, in all the kept groups, and in all the others.
    int group_blocks, kept, skipped;

    INLINE int block(int index) const {
        return index < kept ? groups[index / group_blocks] * group_blocks + index % group_blocks
                            : index + skipped;
    }
};

struct TopKArguments {
    BatchView batch;
    PagedCache keys;
    Cache key_cache;
    // If `groups` is not null, it is an earlier selection with the pattern `coarse`.
    SparsePattern pattern, coarse;
    const u32* groups;
    // `weights` may be null.
    const float *queries, *weights;
    float* scores;
    u32* selected;
    // `first_token` is the batch's token that has the first queries.
    int heads, first_token, score_stride, unused;

    // A token has one selection, or one for each head.
    INLINE int token_of(int selection) const { return pattern.by_kv_head ? selection / heads : selection; }

    // There are none if the token attends to all blocks.
    INLINE Candidates candidates_of(int token) const {
        const int end = batch.run_of(first_token + token).position_of(first_token + token) + 1;
        const int blocks = pattern.needs_selection(end) ? pattern.blocks(end) : 0;
        if (!groups || !coarse.needs_selection(end)) return {blocks, nullptr, 1, 0, 0};
        const int size = coarse.block_size / pattern.block_size;
        const int skipped = (coarse.blocks(end) - coarse.top_k) * size;
        return {blocks - skipped, groups + (u64)token * coarse.top_k, size, coarse.top_k * size, skipped};
    }
};

// The product of one head's query with a key.
INLINE float multiply_key(const TopKArguments& call, int head, u8* entry) {
    const float4* query = (const float4*)(call.queries + (u64)head * call.key_cache.width);
    float product = 0;
    for (int column = 0; column < call.key_cache.width; column += 8) {
        float key[8];
        call.key_cache.load<false>(key, entry, 0, 0, column);
        const float4 a = __ldg(query + column / 4), b = __ldg(query + column / 4 + 1);
        product += a.x * key[0] + a.y * key[1] + a.z * key[2] + a.w * key[3] + b.x * key[4] + b.y * key[5] +
                   b.z * key[6] + b.w * key[7];
    }
    return product;
}

INLINE float score_key(const TopKArguments& call, int token, u8* entry) {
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

// The grid's y is selections. Along its x, the thread blocks stride over the candidates, and a thread takes
// one key.
KERNEL(score_blocks, TopKArguments, TOP_K_THREADS) {
    __shared__ float key_scores[TOP_K_THREADS];
    const TopKArguments& call = arguments;
    const int selection = blockIdx.y, token = call.token_of(selection);
    const Candidates candidates = call.candidates_of(token);
    const Entries keys = call.keys.of(call.batch.run_of(call.first_token + token));
    const int block_keys = call.pattern.block_size * call.keys.per_page / PAGE;
    const int round = TOP_K_THREADS / block_keys, own = threadIdx.x / block_keys,
              key = threadIdx.x % block_keys;
    for (int first = blockIdx.x * round; first < candidates.count; first += gridDim.x * round) {
        const bool has_key = own < round && first + own < candidates.count;
        float score = 0;
        if (has_key) {
            u8* entry = keys.at(candidates.block(first + own) * block_keys + key);
            score = call.pattern.by_kv_head ? multiply_key(call, selection, entry)
                                            : score_key(call, token, entry);
        }
        if (block_keys > 1) {
            __syncthreads();
            key_scores[threadIdx.x] = score;
            __syncthreads();
        }
        if (has_key && key == 0) {
            for (int i = 1; i < block_keys; i++) score = fmaxf(score, key_scores[threadIdx.x + i]);
            call.scores[(u64)selection * call.score_stride + first + own] = score;
        }
    }
}

// A thread block takes one selection. A radix select finds the k-th best score a byte at a time, and then
// each thread writes the selected blocks of its own range of scores.
KERNEL(top_k_blocks, TopKArguments, TOP_K_THREADS) {
    __shared__ int counts[TOP_K_THREADS], tie_counts[TOP_K_THREADS];
    const TopKArguments& call = arguments;
    const Candidates candidates = call.candidates_of(call.token_of(blockIdx.x));
    const int blocks = candidates.count;
    if (blocks == 0) return;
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
        if (rank_of(block) > threshold || (rank_of(block) == threshold && tied++ < ties))
            *selected++ = candidates.block(block);
    }
}
