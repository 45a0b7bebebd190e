// The rotary position embedding, with the norm of each head before it.
#pragma once
#include "common.cuh"

struct RopeHeads {
    // Where the heads are read from, `source_stride` apart. It may be `values`.
    const float* source;
    float* values;
    // The norm of each head's start. Without weights, there is none.
    Norm norm;
    // `count` is the heads of each token. `offset` is the first value that is rotated.
    int count, width, offset, source_stride;
};

struct Rotation {
    // Each row has `pairs` cosines, and then as many sines.
    const float* angles;
    int pairs;
    // Whether values 2i and 2i + 1 are a pair, and not i and i + pairs.
    int adjacent;

    // A warp normalizes and rotates one head, and may read all of it afterwards.
    INLINE void apply(const RopeHeads& heads, u64 index, u64 angle_row) const {
        const int length = heads.norm.length;
        const float *source = heads.source + index * heads.source_stride, *weights = heads.norm.weights;
        const float* cosines = angles + angle_row * 2 * pairs;
        float* head = heads.values + index * heads.width;
        float factor = 1;
        if (weights) {
            float sum = 0;
            for (int i = lane_index(); i < length; i += WARP) sum += source[i] * source[i];
            factor = rsqrtf(warp_sum(sum) / length + heads.norm.epsilon);
        }
        const auto normed = [&](int i) { return i < length ? source[i] * factor * weights[i] : source[i]; };
        for (int pair = lane_index(); pair < pairs; pair += WARP) {
            const int first = heads.offset + (adjacent ? 2 * pair : pair),
                      second = first + (adjacent ? 1 : pairs);
            const float x = normed(first), y = normed(second), cosine = cosines[pair],
                        sine = cosines[pairs + pair];
            head[first] = x * cosine - y * sine;
            head[second] = x * sine + y * cosine;
        }
        for (int i = lane_index(); i < (source == head ? length : heads.width); i += WARP) {
            if (i < heads.offset || i >= heads.offset + 2 * pairs) head[i] = normed(i);
        }
        __syncwarp();
    }
};
