// Chooses experts from a router's scores: the best `top_k`, weighted by a softmax over them. One warp takes a
// token. Each lane looks after every 32nd score, and lane i ends with the i-th best choice.
#pragma once
#include "common.cuh"

constexpr int MAX_ROUTED_EXPERTS = 1024;

struct RouteArguments {
    const float* scores;
    Choice* choices;
    int experts, top_k;
    float scale;
    int unused;
};

// Maps floats to integers of the same order, and back.
INLINE int flip_negative(int bits) { return bits < 0 ? bits ^ 0x7fffffff : bits; }

INLINE void route_token(const RouteArguments& route, u64 token) {
    constexpr int TAKEN = -0x7fffffff - 1;
    __shared__ int keys[MAX_ROUTED_EXPERTS];
    for (int expert = lane_index(); expert < route.experts; expert += WARP) {
        // Past the L1 cache, since other blocks of this launch may have written it. A NaN must be chosen.
        const float score = __ldcg(route.scores + token * route.experts + expert);
        keys[expert] = score != score ? 0x7fffffff : flip_negative(__float_as_int(score + 0.0f));
    }
    Choice mine = {0, 0};
    float best_score = 0;
    for (int rank = 0; rank < route.top_k; rank++) {
        int key = TAKEN, expert = 0;
        for (int i = lane_index(); i < route.experts; i += WARP) {
            if (keys[i] > key) key = keys[i], expert = i;
        }
        const int best = reduce_lanes(key, [](int a, int b) { return max(a, b); });
        // Of equal scores the lower index wins.
        expert =
            reduce_lanes(key == best ? expert : MAX_ROUTED_EXPERTS, [](int a, int b) { return min(a, b); });
        if (expert % WARP == lane_index()) keys[expert] = TAKEN;
        const float score = __int_as_float(flip_negative(best));
        if (rank == 0) best_score = score;
        if (rank == lane_index()) mine = {(u32)expert, __expf(score - best_score)};
    }
    mine.weight *= route.scale / warp_sum(mine.weight);
    if (lane_index() < route.top_k) route.choices[token * route.top_k + lane_index()] = mine;
}

KERNEL(route, RouteArguments, WARP) { route_token(arguments, blockIdx.x); }
