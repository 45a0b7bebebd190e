#version 460
#extension GL_GOOGLE_include_directive : require
// Hyper-connections. A token's streams lie side by side.
#include "common.glsl"

ARGUMENTS(SinkhornArguments, mixing);
ARGUMENTS(WeighArguments, weighing);
ARGUMENTS(StreamArguments, call);

const int MAX_STREAMS = 8;
shared float square[MAX_STREAMS * MAX_STREAMS];

// A block takes one token, and a thread one row or one column of its mixing matrix.
void sinkhorn() {
    const int count = mixing.streams, own = THREAD < count ? count : 0;
    Floats row = Floats(row_at(mixing.rows, BLOCK.x, mixing.width));
    if (THREAD < mixing.width) {
        const int part = min(THREAD / count, 2);
        const float value = row.at[THREAD] * mixing.scales[part] + Floats(mixing.biases).at[THREAD];
        if (part == 0) row.at[THREAD] = sigmoid(value) + mixing.epsilon;
        else if (part == 1) row.at[THREAD] = 2 * sigmoid(value);
        else square[THREAD - 2 * count] = value;
    }
    if (mixing.width == count) return;
    barrier();
    const int first = THREAD * count;
    float largest = LOWEST, total = 0;
    for (int i = 0; i < own; i++) largest = max(largest, square[first + i]);
    for (int i = 0; i < own; i++) total += exp(square[first + i] - largest);
    for (int i = 0; i < own; i++)
        square[first + i] = exp(square[first + i] - largest) / total + mixing.epsilon;
    for (int turn = 0; turn < 2 * mixing.iterations - 1; turn++) {
        const int start = turn % 2 == 1 ? first : THREAD, stride = turn % 2 == 1 ? 1 : count;
        float sum = mixing.epsilon;
        barrier();
        for (int i = 0; i < own; i++) sum += square[start + i * stride];
        for (int i = 0; i < own; i++) square[start + i * stride] /= sum;
    }
    barrier();
    if (THREAD >= 2 * count && THREAD < mixing.width) row.at[THREAD] = square[THREAD - 2 * count];
}

// A block takes one token. Each thread keeps a running softmax of all scores, and the score of one stream.
void weigh() {
    const int width = weighing.norm.length_;
    float own_score = 0, largest = LOWEST, total = 0;
    for (int stream = 0; stream < weighing.count; stream++) {
        const Address values = row_at(weighing.streams, BLOCK.x * weighing.all_streams + stream, width);
        float sum = 0;
        for (int i = THREAD; i < width; i += THREADS)
            sum += Floats(values).at[i] * Floats(weighing.norm.weights).at[i];
        const float factor = block_norm_factor(values, weighing.norm),
                    score = team_sum(sum, THREADS) * factor;
        if (stream == THREAD) own_score = score;
        const float next = max(largest, score);
        total = (stream == 0 ? 0.0 : total * exp(largest - next)) + exp(score - next);
        largest = next;
    }
    if (THREAD >= weighing.all_streams) return;
    Floats(row_at(weighing.weights, BLOCK.x, weighing.all_streams)).at[THREAD] =
        THREAD < weighing.count ? exp(own_score - largest) / total : 0.0;
}

void gather_or_scatter() {
    const int token = BLOCK.x, column = BLOCK.y * THREADS + THREAD, count = call.count, width = call.width;
    if (column >= width) return;
    Floats cells = Floats(row_at(call.streams, token * count, width) + 4 * column);
    Floats single = Floats(row_at(call.single, token, width));
    const int first_weight = token * call.weight_stride;
    if (KERNEL == GATHER_STREAMS) {
        float sum = 0;
        for (int i = 0; i < count; i++)
            sum += float_or(call.weights, first_weight + i, 1.0 / count) * cells.at[i * width];
        single.at[column] = sum;
        return;
    }
    Floats weights = Floats(call.weights + 4 * first_weight);
    float before[MAX_STREAMS];
    [[unroll]] for (int i = 0; i < MAX_STREAMS; i++)
        before[i] = i < count ? cells.at[i * width] : 0.0;
    for (int to = 0; to < count; to++) {
        float sum = call.has_matrix != 0 ? 0.0 : cells.at[to * width];
        [[unroll]] for (int i = 0; i < MAX_STREAMS; i++) {
            if (call.has_matrix != 0 && i < count) sum += before[i] * weights.at[(1 + i) * count + to];
        }
        cells.at[to * width] = sum + weights.at[to] * single.at[column];
    }
}

void main() {
    if (KERNEL == SINKHORN) sinkhorn();
    else if (KERNEL == WEIGH_STREAMS) weigh();
    else gather_or_scatter();
}
