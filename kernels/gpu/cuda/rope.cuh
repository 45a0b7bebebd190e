// The rotary position embedding, with the norm of each head before it.
#pragma once
#include "common.cuh"

constexpr int ROPE_THREADS = 256;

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
KERNEL(rope, RopeArguments, ROPE_THREADS) {
    int index = blockIdx.y * (ROPE_THREADS / WARP) + warp_index();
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
