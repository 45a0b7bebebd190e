// Passes over rows of activations: norms, sums, gates and RoPE.
#pragma once
#include "common.cuh"

constexpr int ROW_THREADS = 256;
// The index of a choice whose expert another device has run.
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
    FusedAdd fused_add;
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
    store_result(arguments.sums, i, sum, arguments.fused_add);
}

enum Function { COPY, MULTIPLY, SIGMOID, SILU, SOFT_CAP, OWN_SIGMOID, OWN_SILU, SOFTPLUS, EXP, SIGNED_ROOT };

struct ElementwiseArguments {
    // It is null for a unary function, whose parameter is `constant`.
    const float* from;
    float* to;
    // The floats from one row to the next, and for `from` also from one column to the next.
    u32 from_stride, from_step, to_stride, rows, width;
    int function;
    float constant;
    int unused;
};

// A thread takes one value.
KERNEL(elementwise, ElementwiseArguments, ROW_THREADS) {
    const ElementwiseArguments& call = arguments;
    const u64 i = (u64)blockIdx.x * ROW_THREADS + threadIdx.x, row = i / call.width, column = i % call.width;
    if (row >= call.rows) return;
    const float from =
        call.from ? call.from[row * call.from_stride + column * call.from_step] : call.constant;
    float& to = call.to[row * call.to_stride + column];
    if (call.function == COPY) to = from;
    else if (call.function == SIGMOID) to *= sigmoid(from);
    else if (call.function == SILU) to *= from * sigmoid(from);
    else if (call.function == SOFT_CAP) to = from * (2 * sigmoid(2 * to / from) - 1);
    else if (call.function == OWN_SIGMOID) to = from * sigmoid(to);
    else if (call.function == OWN_SILU) to *= sigmoid(to);
    else if (call.function == SOFTPLUS) to = softplus(to);
    else if (call.function == EXP) to = expf(to);
    else if (call.function == SIGNED_ROOT) to = to == 0 ? 0.0f : fmaxf(sqrtf(fabsf(to)), from) * (to / fabsf(to));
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

struct RopeHeads {
    float* values;
    // The norm of each head's start. Without weights, there is none.
    Norm norm;
    // `count` is the heads of each token. `offset` is the first value that is rotated.
    int count, width, offset, unused;
};

struct RopeArguments {
    // The queries and the keys.
    RopeHeads heads[2];
    // For each token: `pairs` cosines, then as many sines.
    const float* angles;
    int pairs;
    // Whether values 2i and 2i + 1 are a pair, and not i and i + pairs.
    int adjacent;
};

// Normalizes heads, and applies RoPE. The grid is tokens by runs of heads, and a warp takes one head.
KERNEL(rope, RopeArguments, ROW_THREADS) {
    int index = blockIdx.y * (ROW_THREADS / WARP) + warp_index();
    const bool is_key = index >= arguments.heads[0].count;
    if (is_key) index -= arguments.heads[0].count;
    const RopeHeads& heads = arguments.heads[is_key];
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
