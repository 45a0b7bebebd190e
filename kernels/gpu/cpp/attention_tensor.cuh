// Flash attention on tensor cores, for a cache of any type. All operands are rounded to halves, and all
// sums are floats.
//
// A round is 64 positions. Each warp scores 16 of them for all rows, and then adds up its own columns of the
// values over all 64. Keys and values go from the cache straight into fragments. The order of a product's
// terms is free, so a lane takes the neighbouring values that one wide load gives it, and the other operand
// follows that order.
#pragma once
#include "attention_tile.cuh"

constexpr int ROUND = 64;
// The columns of the values that a warp takes at once.
constexpr int STRIP_COLUMNS = 32;

// A tile has FRAGMENTS times 16 rows, and a warp has up to STRIPS strips of the values. A lane has two rows
// of each fragment, eight apart: its *lines*.
template <int FRAGMENTS, int STRIPS> struct TensorAttention {
    static constexpr int ROWS = 16 * FRAGMENTS, LINES = 2 * FRAGMENTS;
    struct Shared {
        // Pairs of halves. The padding spreads the rows over the banks.
        __align__(16) u32 weights[ROWS][ROUND / 2 + 4];
        // Each warp's largest score of each row, and at the end its sum of weights.
        float by_warp[ATTEND_WARPS][ROWS];
        u8* entries[ROUND];
    };
    typedef AttentionTile::Round Round;
    typedef float Scores[FRAGMENTS][2][4];

    const AttendArguments& call;
    const AttentionTile& tile;
    Shared& shared;
    // Pairs of halves, `query_words()` for each row.
    u32* queries;
    int ends[LINES];
    float largest[LINES], sums[LINES], outputs[FRAGMENTS][STRIPS][4][4];

    static INLINE int row_of(int line) { return 8 * line + lane_index() / 4; }
    static INLINE int strip_start(int strip) { return (strip * ATTEND_WARPS + warp_index()) * STRIP_COLUMNS; }

    // An odd multiple of 16 words keeps the loads of two rows in different banks.
    INLINE int query_words() const { return (divide_up(call.key_cache.padded_width, 32) | 1) * 16; }

    INLINE void start() {
        for (int row = warp_index(); row < ROWS; row += ATTEND_WARPS) {
            for (int i = lane_index(); i < query_words(); i += WARP) {
                queries[row * query_words() + i] =
                    pack_halves(tile.query(row, 2 * i), tile.query(row, 2 * i + 1));
            }
        }
#pragma unroll
        for (int line = 0; line < LINES; line++) {
            ends[line] = row_of(line) < tile.rows ? tile.end_of(row_of(line)) : 0;
            largest[line] = NO_SCORE;
        }
        __syncthreads();
    }

    template <bool CONVERTS> INLINE void score(Scores& scores, const Round& round, int count) const {
        const Cache& cache = call.key_cache;
#pragma unroll(FRAGMENTS == 1 ? 4 : 1)
        for (int depth = 0; depth < cache.padded_width; depth += 32) {
            const int column = depth + lane_index() % 4 * 8;
            Words<4> keys[2] = {};
#pragma unroll
            for (int n = 0; n < 2; n++) {
                const int index = 16 * warp_index() + 8 * n + lane_index() / 4;
                if (index >= count || column >= cache.padded_width) continue;
                keys[n] = cache.load_halves<CONVERTS, 8>(round.memory(index), round.kv_head(),
                                                         round.position(index), column);
            }
#pragma unroll
            for (int m = 0; m < FRAGMENTS; m++) {
                const uint4 upper = *(const uint4*)(queries + row_of(2 * m) * query_words() + column / 2);
                const uint4 lower = *(const uint4*)(queries + row_of(2 * m + 1) * query_words() + column / 2);
#pragma unroll
                for (int n = 0; n < 2; n++) {
                    mma_f16(scores[m][n], {upper.x, lower.x, upper.y, lower.y}, keys[n][0], keys[n][1]);
                    mma_f16(scores[m][n], {upper.z, lower.z, upper.w, lower.w}, keys[n][2], keys[n][3]);
                }
            }
        }
    }

    // Turns the scores of the round from `first` on into weights in shared memory, and rescales all that came
    // before.
    INLINE void softmax(const Scores& scores, int first) {
        const int own = 16 * warp_index() + lane_index() % 4 * 2;
        const auto score_at = [&](int line, int i) { return scores[line / 2][i / 2][line % 2 * 2 + i % 2]; };
        const auto is_seen = [&](int line, int i) {
            const int position = first + own + i / 2 * 8 + i % 2;
            return position < ends[line] && position >= tile.window_start(ends[line]);
        };
#pragma unroll
        for (int line = 0; line < LINES; line++) {
            float best = NO_SCORE;
#pragma unroll
            for (int i = 0; i < 4; i++) best = is_seen(line, i) ? fmaxf(best, score_at(line, i)) : best;
            best = reduce_lanes<4>(best, [](float a, float b) { return fmaxf(a, b); });
            if (lane_index() % 4 == 0) shared.by_warp[warp_index()][row_of(line)] = best;
        }
        __syncthreads();
#pragma unroll
        for (int line = 0; line < LINES; line++) {
            float best = largest[line], weights[4];
#pragma unroll
            for (int warp = 0; warp < ATTEND_WARPS; warp++)
                best = fmaxf(best, shared.by_warp[warp][row_of(line)]);
            const float rescale = __expf(largest[line] - best);
            largest[line] = best;
#pragma unroll
            for (int i = 0; i < 4; i++)
                weights[i] = is_seen(line, i) ? __expf(score_at(line, i) - best) : 0.0f;
            sums[line] = sums[line] * rescale + weights[0] + weights[1] + weights[2] + weights[3];
            shared.weights[row_of(line)][own / 2] = pack_halves(weights[0], weights[1]);
            shared.weights[row_of(line)][own / 2 + 4] = pack_halves(weights[2], weights[3]);
#pragma unroll
            for (int i = 0; i < STRIPS * 8; i++)
                outputs[line / 2][i / 8][i / 2 % 4][line % 2 * 2 + i % 2] *= rescale;
        }
        __syncthreads();
    }

    // A lane loads four columns of four positions. Fragment `n` of a strip then has the columns 4g + n.
    template <bool CONVERTS> INLINE void add_values(const Round& round, int count) {
        const Cache& cache = call.value_cache;
#pragma unroll(FRAGMENTS == 1 ? 2 : 1)
        for (int first = 0; first < count; first += 16) {
            const int own = first + lane_index() % 4 * 4;
#pragma unroll
            for (int strip = 0; strip < STRIPS; strip++) {
                if (strip_start(strip) >= cache.padded_width) continue;
                const int column = strip_start(strip) + lane_index() / 4 * 4;
                Words<2> values[4] = {};
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    if (own + i >= count || column >= cache.padded_width) continue;
                    values[i] = cache.load_halves<CONVERTS, 4>(round.memory(own + i), round.kv_head(),
                                                               round.position(own + i), column);
                }
#pragma unroll
                for (int m = 0; m < FRAGMENTS; m++) {
                    const uint2 upper = *(const uint2*)&shared.weights[row_of(2 * m)][own / 2];
                    const uint2 lower = *(const uint2*)&shared.weights[row_of(2 * m + 1)][own / 2];
#pragma unroll
                    for (int n = 0; n < 4; n++) {
                        const u32 halves = n % 2 ? 0x7632 : 0x5410;
                        mma_f16(outputs[m][strip][n], {upper.x, lower.x, upper.y, lower.y},
                                __byte_perm(values[0][n / 2], values[1][n / 2], halves),
                                __byte_perm(values[2][n / 2], values[3][n / 2], halves));
                    }
                }
            }
        }
    }

    INLINE void store_outputs() {
#pragma unroll
        for (int line = 0; line < LINES; line++) {
            const float sum = sum_lanes(sums[line], 4);
            if (lane_index() % 4 == 0) shared.by_warp[warp_index()][row_of(line)] = sum;
        }
        __syncthreads();
#pragma unroll
        for (int line = 0; line < LINES; line++) {
            if (row_of(line) >= tile.rows) continue;
            float sum = 0;
#pragma unroll
            for (int warp = 0; warp < ATTEND_WARPS; warp++) sum += shared.by_warp[warp][row_of(line)];
            const bool notes = warp_index() == 0 && lane_index() % 4 == 0;
            const auto to =
                tile.destination(row_of(line), tile.segments == 1, blockIdx.z, largest[line], sum, notes);
#pragma unroll
            for (int i = 0; i < STRIPS * 8; i++) {
                const int column = strip_start(i / 8) + lane_index() % 4 * 8 + i % 8;
                const float output = outputs[line / 2][i / 8][i % 4][line % 2 * 2 + i / 4 % 2];
                if (column < call.value_cache.width) to.values[column] = output * to.factor;
            }
        }
    }

    INLINE void run() {
        start();
        for (int first = tile.start; first < tile.end; first += ROUND) {
            const int count = min(ROUND, tile.end - first);
            const Round round = tile.round_from(first, count, shared.entries);
            Scores scores = {};
            if (16 * warp_index() < count) {
                call.key_cache.is_f16() ? score<false>(scores, round, count)
                                        : score<true>(scores, round, count);
            }
            softmax(scores, first);
            call.value_cache.is_f16() ? add_values<false>(round, count) : add_values<true>(round, count);
        }
        store_outputs();
    }
};

template <int FRAGMENTS, int STRIPS> INLINE void attend_on_tensor_cores(const AttendArguments& call) {
    typedef TensorAttention<FRAGMENTS, STRIPS> Attention;
    __shared__ typename Attention::Shared shared;
    AttentionTile tile = {call};
    if (!tile.find(Attention::ROWS, ROUND)) return;
    Attention attention = {call, tile, shared, (u32*)dynamic_shared()};
    attention.run();
    tile.join_segments();
}
