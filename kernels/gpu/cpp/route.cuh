// Chooses experts from a router's scores, by the rule that src/backend/routing.rs describes. One warp takes a
// token. Each lane looks after every 32nd score, and lane i ends with the i-th best choice.
#pragma once
#include "common.cuh"

constexpr int MAX_ROUTED_EXPERTS = 1024;

enum Scoring { SOFTMAX_SCORES, SIGMOID_SCORES, ROOT_SOFTPLUS_SCORES };

struct RouteArguments {
    const float* scores;
    Choice* choices;
    // A value for each expert, or null.
    const float *bias, *factors;
    // Each token's experts, if the scores only weigh them. Otherwise null.
    const u32* hashed;
    int experts, top_k, groups, groups_used;
    float scale;
    int scoring, normalizes, unused;
};

// The score by which an expert is ranked is kept as an integer key of the same order. A NaN has the highest
// key, so that it is chosen and reaches the output.
constexpr int TAKEN = -0x7fffffff - 1, RULED_OUT = TAKEN + 1, NAN_KEY = 0x7fffffff;

// Lane g looks after group g.
INLINE void keep_best_groups(const RouteArguments& route, int* keys) {
    const int size = route.experts / route.groups, own = lane_index() < route.groups ? size : 0;
    int* members = keys + lane_index() * own;
    float best = -3e38f, second = best;
    __syncwarp();
    for (int i = 0; i < own; i++) {
        const float rank_score = __int_as_float(flip_negative(members[i]));
        second = fmaxf(second, fminf(best, rank_score)), best = fmaxf(best, rank_score);
    }
    const float total = route.scoring != SOFTMAX_SCORES && size > 1 ? best + second : best;
    int better = 0;
    for (int group = 0; group < route.groups; group++) {
        const float other = __shfl_sync(ALL_LANES, total, group);
        better += other > total || (other == total && group < lane_index());
    }
    for (int i = 0; i < own; i++) {
        if (better >= route.groups_used && members[i] != NAN_KEY) members[i] = RULED_OUT;
    }
    __syncwarp();
}

INLINE void route_token(const RouteArguments& route, u64 token) {
    __shared__ int keys[MAX_ROUTED_EXPERTS];
    // This load bypasses the L1 cache, since other blocks of this launch may have written it.
    const auto score_of = [&](int expert) { return __ldcg(route.scores + token * route.experts + expert); };
    const bool is_softmax = route.scoring == SOFTMAX_SCORES;
    float best = -3e38f, total = 1;
    if (is_softmax) {
        for (int i = lane_index(); i < route.experts; i += WARP) best = fmaxf(best, score_of(i));
        best = reduce_lanes(best, [](float a, float b) { return fmaxf(a, b); });
    }
    if (is_softmax && (!route.normalizes || route.bias)) {
        total = 0;
        for (int i = lane_index(); i < route.experts; i += WARP) total += __expf(score_of(i) - best);
        total = warp_sum(total);
    }
    const auto weight_of = [&](float score) {
        if (is_softmax) return __expf(score - best) / total;
        return route.scoring == SIGMOID_SCORES ? sigmoid(score) : sqrtf(softplus(score));
    };
    for (int i = lane_index(); i < route.experts; i += WARP) {
        const float score = score_of(i), bias = route.bias ? route.bias[i] : 0.0f;
        const float rank_score = (route.bias || !is_softmax ? weight_of(score) : score) + bias;
        keys[i] = rank_score != rank_score ? NAN_KEY : flip_negative(__float_as_int(rank_score));
    }
    if (route.groups_used < route.groups) keep_best_groups(route, keys);

    int mine = route.hashed && lane_index() < route.top_k
                   ? (int)route.hashed[token * route.top_k + lane_index()]
                   : -1;
    for (int rank = 0; rank < route.top_k && !route.hashed; rank++) {
        int key = TAKEN, expert = 0;
        for (int i = lane_index(); i < route.experts; i += WARP) {
            if (keys[i] > key) key = keys[i], expert = i;
        }
        const int winner = reduce_lanes(key, [](int a, int b) { return max(a, b); });
        // Of equal scores the lower index wins.
        expert =
            reduce_lanes(key == winner ? expert : MAX_ROUTED_EXPERTS, [](int a, int b) { return min(a, b); });
        if (expert % WARP == lane_index()) keys[expert] = TAKEN;
        if (rank == lane_index()) mine = expert;
    }
    float weight = mine < 0 ? 0.0f : weight_of(score_of(mine));
    weight *= route.normalizes ? route.scale / fmaxf(warp_sum(weight), 1.1754944e-38f) : route.scale;
    if (mine < 0) return;
    if (route.factors) weight *= route.factors[mine];
    route.choices[token * route.top_k + lane_index()] = {(u32)mine, weight};
}
