// Passes over rows of activations: norms, sums, gates and the rotary embedding.
#pragma once
#include "common.cuh"

constexpr int ROW_THREADS = 256;
// In a choice to combine: another device has that expert.
constexpr u32 ELSEWHERE = 0xffffffff;

struct NormArguments {
    const float* input;
    float* output;
    Norm norm;
};

// A block takes one run of as many values as there are weights.
KERNEL(rms_norm, NormArguments, ROW_THREADS) {
    const u64 start = (u64)blockIdx.x * arguments.norm.length;
    const float factor = block_norm_factor(arguments.input + start, arguments.norm);
    for (int i = threadIdx.x; i < arguments.norm.length; i += ROW_THREADS) {
        arguments.output[start + i] = arguments.input[start + i] * factor * arguments.norm.weights[i];
    }
}

struct LayerNormArguments {
    float* values;
    Norm norm;
    const float* biases;
};

// A block takes one row.
KERNEL(layer_norm, LayerNormArguments, ROW_THREADS) {
    const int length = arguments.norm.length;
    float *row = arguments.values + (u64)blockIdx.x * length, sum = 0;
    for (int i = threadIdx.x; i < length; i += ROW_THREADS) sum += row[i];
    const float mean = block_sum(sum) / length;
    for (int i = threadIdx.x; i < length; i += ROW_THREADS) row[i] -= mean;
    __syncthreads();
    const float factor = block_norm_factor(row, arguments.norm);
    for (int i = threadIdx.x; i < length; i += ROW_THREADS) {
        row[i] = row[i] * factor * arguments.norm.weights[i] + arguments.biases[i];
    }
}

struct AddArguments {
    float* sums;
    // `parts` runs of `length` values.
    const float* values;
    Onward onward;
    u64 length;
    float scale;
    int parts;
};

// A thread takes one value.
KERNEL(add, AddArguments, ROW_THREADS) {
    const u64 i = (u64)blockIdx.x * ROW_THREADS + threadIdx.x;
    if (i >= arguments.length) return;
    float sum = arguments.sums[i];
    for (int part = 0; part < arguments.parts; part++) {
        sum += arguments.values[part * arguments.length + i] * arguments.scale;
    }
    store_result(arguments.sums, i, sum, arguments.onward);
}

enum How { COPY, MULTIPLY, SIGMOID, SILU, SOFT_CAP, OWN_SIGMOID, OWN_SILU, SOFTPLUS, EXP, SIGNED_ROOT };

struct BlendArguments {
    // Null where each value changes by itself, with `constant`.
    const float* from;
    float* to;
    // The floats from one row to the next, and for `from` also from one column to the next.
    u32 from_stride, from_step, to_stride, rows, width;
    int how;
    float constant;
    int unused;
};

// A thread takes one value.
KERNEL(blend, BlendArguments, ROW_THREADS) {
    const BlendArguments& call = arguments;
    const u64 i = (u64)blockIdx.x * ROW_THREADS + threadIdx.x, row = i / call.width, column = i % call.width;
    if (row >= call.rows) return;
    const float from =
        call.from ? call.from[row * call.from_stride + column * call.from_step] : call.constant;
    float& to = call.to[row * call.to_stride + column];
    if (call.how == COPY) to = from;
    else if (call.how == SIGMOID) to *= sigmoid(from);
    else if (call.how == SILU) to *= from * sigmoid(from);
    else if (call.how == SOFT_CAP) to = from * (2 * sigmoid(2 * to / from) - 1);
    else if (call.how == OWN_SIGMOID) to = from * sigmoid(to);
    else if (call.how == OWN_SILU) to *= sigmoid(to);
    else if (call.how == SOFTPLUS) to = softplus(to);
    else if (call.how == EXP) to = expf(to);
    else if (call.how == SIGNED_ROOT) to = to == 0 ? 0.0f : fmaxf(sqrtf(fabsf(to)), from) * (to / fabsf(to));
    else to *= from;
}

struct CombineArguments {
    const Choice* choices;
    const float* rows;
    float* output;
    int width, per_token;
};

// Adds up each token's weighted expert outputs. The grid is tokens by runs of columns.
KERNEL(combine, CombineArguments, ROW_THREADS) {
    const u64 width = arguments.width, column = blockIdx.y * ROW_THREADS + threadIdx.x;
    if (column >= width) return;
    float sum = 0;
    for (int i = 0; i < arguments.per_token; i++) {
        const Choice choice = arguments.choices[(u64)blockIdx.x * arguments.per_token + i];
        if (choice.index != ELSEWHERE) sum += choice.weight * arguments.rows[choice.index * width + column];
    }
    arguments.output[blockIdx.x * width + column] = sum;
}

struct Heads {
    float* values;
    // Of each head's start. Without weights, there is none.
    Norm norm;
    // For each token. `offset` is the first value that turns.
    int count, width, offset, unused;
};

struct RotateArguments {
    // The queries and the keys.
    Heads heads[2];
    // For each token: `pairs` cosines, then as many sines.
    const float* angles;
    int pairs;
    // Whether values 2i and 2i + 1 turn together, and not i and i + pairs.
    int adjacent;
};

// Normalizes heads, and turns them. The grid is tokens by runs of heads, and a warp takes one head.
KERNEL(rotate, RotateArguments, ROW_THREADS) {
    int index = blockIdx.y * (ROW_THREADS / WARP) + warp_index();
    const bool is_key = index >= arguments.heads[0].count;
    if (is_key) index -= arguments.heads[0].count;
    const Heads& heads = arguments.heads[is_key];
    if (index >= heads.count) return;

    const int length = heads.norm.length, pairs = arguments.pairs;
    float* head = heads.values + ((u64)blockIdx.x * heads.count + index) * heads.width;
    const float *weights = heads.norm.weights, *angles = arguments.angles + (u64)blockIdx.x * 2 * pairs;
    float factor = 1;
    if (weights) {
        float sum = 0;
        for (int i = lane_index(); i < length; i += WARP) sum += head[i] * head[i];
        factor = rsqrtf(warp_sum(sum) / length + heads.norm.epsilon);
    }
    const auto normed = [&](int i) { return i < length ? head[i] * factor * weights[i] : head[i]; };
    for (int pair = lane_index(); pair < pairs; pair += WARP) {
        const int first = heads.offset + (arguments.adjacent ? 2 * pair : pair),
                  second = first + (arguments.adjacent ? 1 : pairs);
        const float x = normed(first), y = normed(second), cosine = angles[pair], sine = angles[pairs + pair];
        head[first] = x * cosine - y * sine;
        head[second] = x * sine + y * cosine;
    }
    for (int i = lane_index(); i < length; i += WARP) {
        if (i < heads.offset || i >= heads.offset + 2 * pairs) head[i] = normed(i);
    }
}
