// Chooses experts from a router's scores. A block takes a token, and each thread counts the experts that beat
// its own.
#include "common.glsl"

const int MAX_ROUTED_EXPERTS = 1024, MAX_CHOICES = 32;
const int SOFTMAX_SCORES = 0, SIGMOID_SCORES = 1;
// The score by which an expert is ranked is kept as an integer key of the same order. A NaN has the highest
// key, so that it is chosen and reaches the output.
const int RULED_OUT = -0x7fffffff, NAN_KEY = 0x7fffffff;

shared int expert_keys[MAX_ROUTED_EXPERTS], group_keys[MAX_CHOICES], ranked[MAX_CHOICES];

void keep_best_groups(RouteArguments route) {
    const int size = route.experts / route.groups;
    if (THREAD < route.groups) {
        float best = LOWEST, second = LOWEST;
        for (int i = 0; i < size; i++) {
            const float score = intBitsToFloat(flip_negative(expert_keys[THREAD * size + i]));
            second = max(second, min(best, score));
            best = max(best, score);
        }
        group_keys[THREAD] =
            flip_negative(floatBitsToInt(route.scoring != SOFTMAX_SCORES && size > 1 ? best + second : best));
    }
    barrier();
    for (int expert = THREAD; expert < route.experts; expert += THREADS) {
        const int own = expert / size;
        int better = 0;
        for (int group = 0; group < route.groups; group++) {
            better += int(group_keys[group] > group_keys[own] ||
                          (group_keys[group] == group_keys[own] && group < own));
        }
        if (better >= route.groups_used && expert_keys[expert] != NAN_KEY) expert_keys[expert] = RULED_OUT;
    }
    barrier();
}

// For a softmax, `best` is the largest score and `total` the divisor.
float weight_of(int scoring, float score, float best, float total) {
    if (scoring == SOFTMAX_SCORES) return exp(score - best) / total;
    return scoring == SIGMOID_SCORES ? sigmoid(score) : sqrt(softplus(score));
}

// The whole block calls it.
void route_token(RouteArguments route, int token) {
    LiveFloats scores = LiveFloats(row_at(route.scores, token, route.experts));
    const bool is_softmax = route.scoring == SOFTMAX_SCORES;
    float best = LOWEST, total = 1;
    if (is_softmax) {
        for (int i = THREAD; i < route.experts; i += THREADS) best = max(best, scores.at[i]);
        best = team_max(best, THREADS);
    }
    if (is_softmax && (route.normalizes == 0 || route.bias != 0)) {
        total = 0;
        for (int i = THREAD; i < route.experts; i += THREADS) total += exp(scores.at[i] - best);
        total = team_sum(total, THREADS);
    }
    for (int i = THREAD; i < route.experts; i += THREADS) {
        const float score = scores.at[i];
        const float weight =
            route.bias != 0 || !is_softmax ? weight_of(route.scoring, score, best, total) : score;
        expert_keys[i] =
            is_nan(score) ? NAN_KEY : flip_negative(floatBitsToInt(weight + float_or(route.bias, i, 0)));
    }
    barrier();
    if (route.groups_used < route.groups) keep_best_groups(route);

    for (int expert = THREAD; expert < route.experts; expert += THREADS) {
        const int key = expert_keys[expert];
        int rank = 0;
        // Of equal scores the lower index wins.
        for (int other = 0; other < route.experts && rank < route.top_k; other++) {
            rank += int(expert_keys[other] > key || (expert_keys[other] == key && other < expert));
        }
        if (rank < route.top_k) ranked[rank] = expert;
    }
    barrier();

    const int choice = token * route.top_k + THREAD;
    const int mine = THREAD >= route.top_k ? -1
                     : route.hashed != 0   ? Ints(route.hashed).at[choice]
                                           : ranked[THREAD];
    float weight = mine < 0 ? 0.0 : weight_of(route.scoring, scores.at[mine], best, total);
    weight *= route.normalizes != 0 ? route.scale / max(team_sum(weight, MAX_CHOICES), SMALLEST_NORMAL)
                                    : route.scale;
    if (mine >= 0)
        Choices(route.choices).at[choice] = Choice(mine, weight * float_or(route.factors, mine, 1));
}
