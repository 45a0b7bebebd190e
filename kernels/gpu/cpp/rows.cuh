// Passes over rows of activations: norms, sums and gates.
#pragma once
#include "history.cuh"
#include "prologue.cuh"

constexpr int ROW_THREADS = 256;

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

struct PrepareArguments {
    InputPrologue prologue;
    Quantized* groups;
};

// Makes several tokens ready for a multiplication. A block takes one row.
KERNEL(prepare, PrepareArguments, ROW_THREADS) {
    const InputPrologue& prologue = arguments.prologue;
    const u64 start = (u64)blockIdx.x * prologue.width;
    run_prologue(prologue, blockIdx.x, prologue.needs_groups ? arguments.groups + start / GROUP : nullptr,
                 prologue.result ? prologue.result + start : nullptr, nullptr);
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

enum Function {
    COPY,
    MULTIPLY,
    SIGMOID,
    SILU,
    GELU,
    SUM,
    SOFT_CAP,
    OWN_SIGMOID,
    OWN_SILU,
    SOFTPLUS,
    EXP,
    SIGNED_ROOT
};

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
    else if (call.function == GELU) to *= from * sigmoid(1.595769f * from * (1 + 0.044715f * from * from));
    else if (call.function == SUM) to += from;
    else if (call.function == SOFT_CAP) to = soft_cap(from, to);
    else if (call.function == OWN_SIGMOID) to = from * sigmoid(to);
    else if (call.function == OWN_SILU) to *= sigmoid(to);
    else if (call.function == SOFTPLUS) to = softplus(to);
    else if (call.function == EXP) to = expf(to);
    else if (call.function == SIGNED_ROOT)
        to = to == 0 ? 0.0f : fmaxf(sqrtf(fabsf(to)), from) * (to / fabsf(to));
    else to *= from;
}

// For this and the next, the grid is tokens by runs of columns.
KERNEL(shift, HistoryArguments, ROW_THREADS) {
    const History& history = arguments.history;
    const int column = blockIdx.y * ROW_THREADS + threadIdx.x;
    if (column >= history.width) return;
    const RunPlace run = arguments.batch.run_of(blockIdx.x);
    const int position = run.position_of(blockIdx.x) - arguments.distance;
    arguments.output[(u64)blockIdx.x * history.width + column] =
        position < 0 ? 0.0f : history.at(run, position)[column];
}

KERNEL(append_history, HistoryArguments, ROW_THREADS) {
    const History& history = arguments.history;
    const int column = blockIdx.y * ROW_THREADS + threadIdx.x;
    const RunPlace run = arguments.batch.run_of(blockIdx.x);
    const int position = run.position_of(blockIdx.x);
    if (column >= history.width || position + history.length < (int)(run.position + run.tokens)) return;
    history.in_ring(run, position)[column] = history.at(run, position)[column];
}
