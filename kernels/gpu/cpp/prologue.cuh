// What is done to a row of activations before it is multiplied: a norm, a gate, and rounding to 8 bits.
#pragma once
#include "common.cuh"

struct InputPrologue {
    const float* input;
    // Without weights there is no norm. It is as long as a row, or else a power of two from 4 to 128.
    Norm norm;
    // Where the result is kept as floats. It may be null.
    float* result;
    // Each `gate_width` values have as many gates, and the gates of the next follow after `gate_stride`. Both
    // are multiples of four. Without gates it is null.
    const float* gates;
    u32 gate_width, gate_stride;
    // Whether a value is multiplied by its gate's SiLU, and not by its sigmoid.
    int gate_is_silu;
    int width;
    // Whether any matrix takes the row as floats, and whether any takes it in 8 bits.
    int needs_floats, needs_groups;
};

// Four values from `i` on, with zeros beyond the row's end.
INLINE float4 load_four(const float* row, int i, int width) {
    if (width % 4 == 0) return i < width ? *(const float4*)(row + i) : repeated(0);
    const auto at = [&](int j) { return i + j < width ? row[i + j] : 0.0f; };
    return make_float4(at(0), at(1), at(2), at(3));
}

INLINE void store_four(float* row, int i, int width, float4 four) {
    if (!row || i >= width) return;
    if (width % 4 == 0) {
        *(float4*)(row + i) = four;
        return;
    }
    row[i] = four.x;
    if (i + 1 < width) row[i + 1] = four.y;
    if (i + 2 < width) row[i + 2] = four.z;
    if (i + 3 < width) row[i + 3] = four.w;
}

// The whole block calls it. The result goes to `groups`, `floats` and `more_floats`, each of which may be
// null.
INLINE void run_prologue(const InputPrologue& prologue, u64 row, Quantized* groups, float* floats,
                         float* more_floats) {
    const int width = prologue.width;
    const Norm& norm = prologue.norm;
    const float* values = prologue.input + row * width;
    const bool norm_is_whole = norm.length == width;
    const float row_factor = norm_is_whole ? block_norm_factor(values, norm) : 1.0f;
    for (int first = warp_index() * WARP * 4; first < width; first += blockDim.x * 4) {
        const int i = first + lane_index() * 4;
        float4 four = load_four(values, i, width);
        if (norm_is_whole) {
            four = times(times(four, repeated(row_factor)), load_four(norm.weights, i, width));
        } else if (norm.weights) {
            const float factor =
                rsqrtf(sum_lanes(dot(four, four), norm.length / 4) / norm.length + norm.epsilon);
            four = times(times(four, repeated(factor)),
                         *(const float4*)(norm.weights + (i & (norm.length - 1))));
        }
        if (prologue.gates && i < width) {
            const u64 part = row * (width / prologue.gate_width) + i / prologue.gate_width;
            const float4 gates =
                *(const float4*)(prologue.gates + part * prologue.gate_stride + i % prologue.gate_width);
            four = times(four,
                         make_float4(sigmoid(gates.x), sigmoid(gates.y), sigmoid(gates.z), sigmoid(gates.w)));
            if (prologue.gate_is_silu) four = times(four, gates);
        }
        store_four(floats, i, width, four);
        store_four(more_floats, i, width, four);
        if (groups) quantize_four(four, i < width ? groups + i / GROUP : nullptr);
    }
}
