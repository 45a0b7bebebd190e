#version 460
#extension GL_GOOGLE_include_directive : require
// What comes before sparse attention: pooling blocks of positions, and the indexer's top-k selection among
// them.
#include "cache.glsl"
#include "history.glsl"
#include "rope.glsl"
#include "select.glsl"

ARGUMENTS(CompressArguments, pooling);
ARGUMENTS(TopKArguments, call);

// One column of the block that starts at position `first`.
float pool(RunPlace run, int first, int column) {
    const int second_half = pooling.values.width - pooling.keys.width, size = pooling.block_size;
    float largest = LOWEST, total = 0, sum = 0;
    for (int position = second_half > 0 ? max(first - size, 0) : first; position < first + size; position++) {
        const int own = column + (position < first ? 0 : second_half);
        float gate = 0;
        if (pooling.gates.rows != 0) {
            gate = history_at(pooling.gates, run, position).at[own] +
                   Floats(pooling.biases).at[position % size * pooling.values.width + own];
        }
        const float next = max(largest, gate), rescale = exp(largest - next), weight = exp(gate - next);
        largest = next;
        total = total * rescale + weight;
        sum = sum * rescale + weight * history_at(pooling.values, run, position).at[own];
    }
    return sum / total;
}

void compress() {
    const RunPlace run = run_of(pooling.batch, BLOCK.x);
    const int position = position_of(run, BLOCK.x), size = pooling.block_size, block = position / size;
    if ((position + 1) % size != 0) return;
    const Address key = row_at(pooling.keys.values, BLOCK.x, pooling.keys.width);
    for (int column = THREAD; pooling.values.rings != 0 && column < pooling.keys.width; column += THREADS) {
        LiveFloats(key).at[column] = pool(run, block * size, column);
    }
    memory_barrier();
    int earlier_blocks = block - run.position / size;
    for (int index = 0; Runs(pooling.batch.runs).at[index].first_row < run.first_row; index++) {
        const RunPlace other = Runs(pooling.batch.runs).at[index];
        earlier_blocks += (other.position + other.tokens) / size - other.position / size;
    }
    rotate_head(pooling.rotation, pooling.keys, true, BLOCK.x, earlier_blocks, THREADS);
    if (pooling.cache.start == 0) return;
    store_head(pooling.key_cache, entry_of(pooling.cache, run, block), 0, key, THREADS);
}

// A token has one selection, or one for each head.
int token_of(int selection) { return call.pattern.by_kv_head != 0 ? selection / call.heads : selection; }

// The blocks that one token selects among, numbered in the order of their positions: those in the groups that
// an earlier selection has kept, and then those after all groups.
struct Candidates {
    int count;
    Address groups;
    // The blocks in a group, in all the kept groups, and in all the others.
    int group_blocks, kept, skipped;
};

// There are none if the token attends to all blocks.
Candidates candidates_of(int token) {
    const int end = position_of(run_of(call.batch, call.first_token + token), call.first_token + token) + 1;
    const int blocks = needs_selection(call.pattern, end) ? block_count(call.pattern, end) : 0;
    if (call.groups == 0 || !needs_selection(call.coarse, end)) return Candidates(blocks, 0ul, 1, 0, 0);
    const int size = call.coarse.block_size / call.pattern.block_size, groups = call.coarse.top_k;
    const int skipped = (block_count(call.coarse, end) - groups) * size;
    return Candidates(blocks - skipped, row_at(call.groups, token, groups), size, groups * size, skipped);
}

int block_of(Candidates candidates, int index) {
    const int size = candidates.group_blocks;
    const int group = int_or(index < candidates.kept ? candidates.groups : 0ul, index / size, 0);
    return index < candidates.kept ? group * size + index % size : index + candidates.skipped;
}

// The product of one head's query with a key.
float multiply_key(int head, Address entry) {
    Float4s query = Float4s(row_at(call.queries, head, call.key_cache.width));
    float product = 0;
    for (int eighth = 0; 8 * eighth < call.key_cache.width; eighth++) {
        vec4 low, high;
        load_eighth(call.key_cache, entry, 0, eighth, low, high);
        product += dot(query.at[2 * eighth], low) + dot(query.at[2 * eighth + 1], high);
    }
    return product;
}

float score_key(int token, Address entry) {
    const int HEAD_RUN = 8, width = call.key_cache.width, last = (token + 1) * call.heads - 1;
    float score = 0;
    for (int first = token * call.heads; first <= last; first += HEAD_RUN) {
        float products[HEAD_RUN] = float[](0, 0, 0, 0, 0, 0, 0, 0);
        for (int eighth = 0; 8 * eighth < width; eighth++) {
            vec4 low, high;
            load_eighth(call.key_cache, entry, 0, eighth, low, high);
            [[unroll]] for (int head = 0; head < HEAD_RUN; head++) {
                Float4s query = Float4s(row_at(call.queries, min(first + head, last), width));
                products[head] += dot(query.at[2 * eighth], low) + dot(query.at[2 * eighth + 1], high);
            }
        }
        [[unroll]] for (int head = 0; head < HEAD_RUN; head++) {
            if (first + head <= last && products[head] > 0)
                score += float_or(call.weights, first + head, 1) * products[head];
        }
    }
    return score;
}

shared float key_scores[THREADS];

void score_blocks() {
    const int selection = BLOCK.y, token = token_of(selection);
    const Candidates candidates = candidates_of(token);
    const RunPlace run = run_of(call.batch, call.first_token + token);
    const int block_keys = call.pattern.block_size * call.keys.per_page / PAGE;
    const int span = THREADS / block_keys, own = THREAD / block_keys, key = THREAD % block_keys;
    for (int first = BLOCK.x * span; first < candidates.count; first += grid.x * span) {
        const bool has_key = own < span && first + own < candidates.count;
        float score = 0;
        if (has_key) {
            const Address entry =
                entry_of(call.keys, run, block_of(candidates, first + own) * block_keys + key);
            score = call.pattern.by_kv_head != 0 ? multiply_key(selection, entry) : score_key(token, entry);
        }
        if (block_keys > 1) {
            barrier();
            key_scores[THREAD] = score;
            barrier();
        }
        if (has_key && key == 0) {
            for (int i = 1; i < block_keys; i++) score = max(score, key_scores[THREAD + i]);
            Floats(row_at(call.scores, selection, call.score_stride)).at[first + own] = score;
        }
    }
}

uint rank_of(int block) {
    return uint(flip_negative(Ints(row_at(call.scores, BLOCK.x, call.score_stride)).at[block])) ^ 0x80000000u;
}

// For each thread's range of scores: how many are above the threshold, and how many equal it.
shared ivec2 range_counts[THREADS];

void top_k_blocks() {
    const Candidates candidates = candidates_of(token_of(BLOCK.x));
    const int blocks = candidates.count;
    if (blocks == 0) return;
    uint threshold = 0;
    int ties = call.pattern.top_k;
    for (int shift = 24; shift >= 0; shift -= 8) {
        clear_digit_counts();
        for (int block = THREAD; block < blocks; block += THREADS) {
            if ((rank_of(block) ^ threshold) >> shift < 256)
                atomicAdd(digit_counts[rank_of(block) >> shift & 255u], 1);
        }
        choose_digit(ties);
        ties -= keys_above;
        threshold |= uint(chosen_digit) << shift;
    }

    const int range = divide_up(blocks, THREADS), first = THREAD * range, end = min(first + range, blocks);
    ivec2 counts = ivec2(0);
    for (int block = first; block < end; block++)
        counts += ivec2(rank_of(block) > threshold, rank_of(block) == threshold);
    range_counts[THREAD] = counts;
    barrier();
    if (first >= end) return;
    counts = ivec2(0);
    for (int other = 0; other < THREAD; other++) counts += range_counts[other];
    int next = BLOCK.x * call.pattern.top_k + counts.x + min(counts.y, ties);
    for (int block = first; block < end; block++) {
        if (rank_of(block) > threshold || (rank_of(block) == threshold && counts.y++ < ties))
            Ints(call.selected).at[next++] = block_of(candidates, block);
    }
}

void main() {
    if (KERNEL == COMPRESS) compress();
    else if (KERNEL == SCORE_BLOCKS) score_blocks();
    else top_k_blocks();
}
