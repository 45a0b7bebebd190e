#version 460
#extension GL_GOOGLE_include_directive : require
// RoPE, storing keys and values, and causal attention in tiles. For each page of 128 positions, a thread
// scores one position, a team updates a row's softmax, and a thread adds up eight columns of the values for
// half of the rows.
#define THREADS 128
#include "attention_tile.glsl"
#include "rope.glsl"

ARGUMENTS(AppendArguments, appending);
ARGUMENTS(RopeArguments, rotating);
ARGUMENTS(HadamardArguments, mixing);

// In `rope` and `append`, a block takes eight heads.
const int HEAD_LANES = THREADS / 8;

void store_keys_and_values(AppendArguments append, int token, int kv_head) {
    const RunPlace place = run_of(append.batch, append.first_token + token);
    const int position =
                  append.is_bidirectional != 0 ? token : position_of(place, append.first_token + token),
              head = token * append.kv_heads + kv_head;
    const bool is_sparse = append.is_sparse != 0;
    const Address memory =
        is_sparse ? entry_of(append.cache, place, position) : page_of(append.cache, place, position / PAGE);
    const int line = is_sparse ? kv_head : kv_head * PAGE + position % PAGE;
    [[dont_unroll]] for (int part = 0; part < (append.values != 0 ? 2 : 1); part++) {
        const Cache cache = part == 0 ? append.key_cache : append.value_cache;
        store_head(cache, memory, line, row_at(part == 0 ? append.keys : append.values, head, cache.width),
                   HEAD_LANES);
    }
}

void rope() {
    int index = BLOCK.y * 8 + THREAD / HEAD_LANES;
    const bool is_key = index >= rotating.heads[0].count;
    if (is_key) index -= rotating.heads[0].count;
    const RopeHeads heads = is_key ? rotating.heads[1] : rotating.heads[0];
    const bool has_head = index < heads.count;
    rotate_head(rotating.rotation, heads, has_head, BLOCK.x * heads.count + index, BLOCK.x, HEAD_LANES);
    if (has_head && is_key && rotating.append.keys != 0)
        store_keys_and_values(rotating.append, BLOCK.x, index);
}

const int HADAMARD_FLOATS = 512;
shared float mixed[KERNEL == HADAMARD ? HADAMARD_FLOATS : 1];

void hadamard() {
    const HadamardRows own = BLOCK.y == 0 ? mixing.rows[0] : BLOCK.y == 1 ? mixing.rows[1] : mixing.rows[2];
    const int first = BLOCK.x * HADAMARD_FLOATS;
    const int count = own.order > 1 ? min(HADAMARD_FLOATS, own.floats - first) : 0;
    for (int i = THREAD; i < count; i += THREADS)
        mixed[i] = Floats(own.values).at[first + i] * inversesqrt(float(own.order));
    barrier();
    for (int step = 1; step < own.order; step *= 2) {
        for (int pair = THREAD; pair < count / 2; pair += THREADS) {
            const int i = pair + (pair & -step);
            const float a = mixed[i], b = mixed[i + step];
            mixed[i] = a + b;
            mixed[i + step] = a - b;
        }
        barrier();
    }
    for (int i = THREAD; i < count; i += THREADS) Floats(own.values).at[first + i] = mixed[i];
}

const int ROWS = KERNEL == ATTEND_PLAIN_16 ? 16 : 8, OWN_ROWS = ROWS / 2, ROW_LANES = THREADS / ROWS;

// The rows' scaled queries, and at the end their outputs.
shared vec4 shared_rows[SHARED_QUADS];
// Scores, and then weights. The padding spreads the rows over the banks.
shared float weights[ROWS][PAGE + 1];
shared float row_largest[ROWS], row_sums[ROWS], rescales[ROWS];
shared Address memories[PAGE];

void load_queries() {
    const int quads = call.key_cache.padded_width / 4, width = call.key_cache.width;
    for (int item = THREAD; item < ROWS * quads; item += THREADS) {
        const int row = item / quads;
        shared_rows[item] =
            row < rows
                ? load_four(row_at(call.queries, head_of(row), width), item % quads * 4, width) * call.scale
                : vec4(0);
    }
}

void score(Address memory) {
    const int quads = call.key_cache.padded_width / 4;
    float scores[ROWS];
    [[unroll]] for (int row = 0; row < ROWS; row++)
        scores[row] = 0;
    for (int eighth = 0; eighth < quads / 2; eighth++) {
        vec4 low, high;
        load_eighth(call.key_cache, memory, line_of(THREAD), eighth, low, high);
        [[unroll]] for (int row = 0; row < ROWS; row++) {
            scores[row] += dot(shared_rows[row * quads + 2 * eighth], low) +
                           dot(shared_rows[row * quads + 2 * eighth + 1], high);
        }
    }
    [[unroll]] for (int row = 0; row < ROWS; row++)
        weights[row][THREAD] = scores[row];
}

// Turns the scores of `count` positions from `start` on into weights. `largest` and `sum` are those of this
// team's row.
void softmax(int start, int count, inout float largest, inout float sum) {
    const int row = THREAD / ROW_LANES, member = THREAD % ROW_LANES;
    const int visible = row < rows ? min(count, end_of(row) - start) : 0,
              passed = window_start(end_of(row)) - start;
    float best = largest, added = 0;
    for (int i = member; i < visible; i += ROW_LANES) best = i >= passed ? max(best, weights[row][i]) : best;
    best = team_max(best, ROW_LANES);
    for (int i = member; i < count; i += ROW_LANES) {
        weights[row][i] = i >= passed && i < visible ? exp(weights[row][i] - best) : 0.0;
        added += weights[row][i];
    }
    const float rescale = exp(largest - best);
    sum = sum * rescale + team_sum(added, ROW_LANES);
    largest = best;
    if (member != 0) return;
    rescales[row] = rescale;
    row_largest[row] = largest;
    row_sums[row] = sum;
}

void store_results() {
    const int width = call.value_cache.width, quads = call.value_cache.padded_width / 4;
    for (int item = THREAD; item < rows * width; item += THREADS) {
        const int row = item / width, column = item % width;
        const float value = shared_rows[row * quads + (column >> 2)][column & 3];
        if (segments == 1) {
            store_output(row, column, value, row_largest[row], row_sums[row]);
            continue;
        }
        LiveFloats partial = partial_of(row, BLOCK.z);
        partial.at[2 + column] = value;
        if (column > 0) continue;
        partial.at[0] = row_largest[row];
        partial.at[1] = row_sums[row];
    }
}

void attend() {
    if (!find_tile(ROWS)) return;
    // Threads beyond two for each eight columns take other positions, as further *slices*.
    const int eighths = call.value_cache.padded_width / 8, slices = min(THREADS / (2 * eighths), 8);
    const int eighth = THREAD % eighths, own_row = THREAD / eighths % 2 * OWN_ROWS,
              slice = THREAD / (2 * eighths);
    load_queries();
    barrier();

    vec4 outputs[2 * OWN_ROWS];
    [[unroll]] for (int i = 0; i < 2 * OWN_ROWS; i++)
        outputs[i] = vec4(0);
    float largest = LOWEST, sum = 0;
    for (int start = segment_start; start < segment_end; start += PAGE) {
        const int count = min(PAGE, segment_end - start);
        if (THREAD < count) {
            memories[THREAD] = memory_of(start + THREAD);
            score(memories[THREAD]);
        }
        barrier();
        softmax(start, count, largest, sum);
        barrier();
        [[unroll]] for (int i = 0; i < 2 * OWN_ROWS; i++)
            outputs[i] *= rescales[own_row + i / 2];
        for (int index = slice; index < count && slice < slices; index += slices) {
            vec4 low, high;
            load_eighth(call.value_cache, memories[index], line_of(index), eighth, low, high);
            [[unroll]] for (int row = 0; row < OWN_ROWS; row++) {
                outputs[2 * row] += weights[own_row + row][index] * low;
                outputs[2 * row + 1] += weights[own_row + row][index] * high;
            }
        }
        barrier();
    }
    for (int adding = 0; adding < slices; adding++) {
        if (adding == slice) {
            [[unroll]] for (int i = 0; i < 2 * OWN_ROWS; i++) {
                const int at = ((own_row + i / 2) * eighths + eighth) * 2 + i % 2;
                shared_rows[at] = adding == 0 ? outputs[i] : shared_rows[at] + outputs[i];
            }
        }
        barrier();
    }
    store_results();
    if (segments > 1) join_segments();
}

void main() {
    if (KERNEL == ROPE) {
        rope();
    } else if (KERNEL == APPEND) {
        const int kv_head = BLOCK.y * 8 + THREAD / HEAD_LANES;
        if (kv_head < appending.kv_heads) store_keys_and_values(appending, BLOCK.x, kv_head);
    } else if (KERNEL == HADAMARD) {
        hadamard();
    } else {
        attend();
    }
}
