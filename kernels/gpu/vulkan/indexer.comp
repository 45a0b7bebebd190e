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
    store_head(pooling.key_cache, entry_of(pooling.cache, run, block), 0, key, THREADS);
}

// The blocks that a token chooses among, or 0 if it takes them all.
int blocks_of(int token) {
    const int end = position_of(run_of(call.batch, call.first_token + token), call.first_token + token) + 1;
    return needs_selection(call.pattern, end) ? end / call.pattern.block_size : 0;
}

float score_block(int token, Address entry) {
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

void score_blocks() {
    const int token = BLOCK.y, blocks = blocks_of(token);
    const RunPlace run = run_of(call.batch, call.first_token + token);
    for (int block = BLOCK.x * THREADS + THREAD; block < blocks; block += grid.x * THREADS) {
        Floats(row_at(call.scores, token, call.score_stride)).at[block] =
            score_block(token, entry_of(call.keys, run, block));
    }
}

uint rank_of(int block) {
    return uint(flip_negative(Ints(row_at(call.scores, BLOCK.x, call.score_stride)).at[block])) ^ 0x80000000u;
}

// For each thread's range of scores: how many are above the threshold, and how many equal it.
shared ivec2 range_counts[THREADS];

void top_k_blocks() {
    const int blocks = blocks_of(BLOCK.x);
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
            Ints(call.selected).at[next++] = block;
    }
}

void main() {
    if (KERNEL == COMPRESS) compress();
    else if (KERNEL == SCORE_BLOCKS) score_blocks();
    else top_k_blocks();
}
