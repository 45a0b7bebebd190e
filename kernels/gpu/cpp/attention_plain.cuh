// Attention for cards without tensor cores. For each page of 128 positions, a thread scores one position, a
// warp updates a row's softmax, and a thread adds up four columns of the values.
#pragma once
#include "attention_tile.cuh"

// The loads of keys that a thread has under way. With more than one, AMD's compiler runs out of registers.
#ifdef NARROW_FRAGMENTS
constexpr int KEY_LOADS = 4;
#else
constexpr int KEY_LOADS = 1;
#endif

template <int ROWS> struct PlainAttention {
    struct Shared {
        // Scores, and then weights. The padding spreads a row over the banks.
        __align__(16) float weights[ATTEND_THREADS][ROWS + 4];
        float largest[ROWS], sums[ROWS], rescales[ROWS];
        u8* entries[ATTEND_THREADS];
    };
    typedef AttentionTile::Round Round;

    const AttendArguments& call;
    const AttentionTile& tile;
    Shared& shared;
    // The rows' scaled queries, and at the end their outputs.
    float* shared_rows;

    INLINE void load_queries() const {
        const int width = call.key_cache.padded_width;
        for (int row = warp_index(); row < ROWS; row += ATTEND_WARPS) {
            for (int i = lane_index(); i < width; i += WARP)
                shared_rows[row * width + i] = tile.query(row, i);
            if (lane_index() == 0) shared.largest[row] = NO_SCORE, shared.sums[row] = 0;
        }
    }

    template <bool CONVERTS> INLINE void score(const Round& round) const {
        const int width = call.key_cache.padded_width;
        float scores[ROWS] = {};
#pragma unroll(KEY_LOADS)
        for (int i = 0; i < width / 8; i++) {
            float k[8];
            call.key_cache.load<CONVERTS>(k, round.memory(threadIdx.x), round.kv_head(),
                                          round.position(threadIdx.x), 8 * i);
#pragma unroll
            for (int row = 0; row < ROWS; row++) {
                const float4* query = (const float4*)(shared_rows + row * width) + 2 * i;
                scores[row] += dot(query[0], make_float4(k[0], k[1], k[2], k[3])) +
                               dot(query[1], make_float4(k[4], k[5], k[6], k[7]));
            }
        }
#pragma unroll
        for (int row = 0; row < ROWS; row++) shared.weights[threadIdx.x][row] = scores[row];
    }

    // Turns a row's scores for `count` positions from `start` into weights.
    INLINE void softmax(int row, int start, int count) const {
        const int visible = row < tile.rows ? min(count, tile.end_of(row) - start) : 0;
        const int passed = tile.window_start(tile.end_of(row)) - start;
        const float before = shared.largest[row];
        float largest = before, sum = 0;
        for (int i = lane_index(); i < visible; i += WARP) {
            if (i >= passed) largest = fmaxf(largest, shared.weights[i][row]);
        }
        largest = reduce_lanes(largest, [](float a, float b) { return fmaxf(a, b); });
        for (int i = lane_index(); i < count; i += WARP) {
            sum += shared.weights[i][row] =
                i >= passed && i < visible ? __expf(shared.weights[i][row] - largest) : 0.0f;
        }
        sum = warp_sum(sum);
        if (lane_index() != 0) return;
        shared.rescales[row] = __expf(before - largest);
        shared.sums[row] = shared.sums[row] * shared.rescales[row] + sum;
        shared.largest[row] = largest;
    }

    template <bool CONVERTS>
    INLINE void add_value(float (&outputs)[ROWS][4], const Round& round, int i, int column) const {
        float value[4];
        call.value_cache.load<CONVERTS>(value, round.memory(i), round.kv_head(), round.position(i), column);
#pragma unroll
        for (int row = 0; row < ROWS; row += 4) {
            const float4 four = *(const float4*)&shared.weights[i][row];
            const float weights[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
            for (int j = 0; j < 16; j++) outputs[row + j / 4][j % 4] += weights[j / 4] * value[j % 4];
        }
    }

    INLINE void store_outputs() const {
        for (int row = warp_index(); row < tile.rows; row += ATTEND_WARPS) {
            const auto to = tile.destination(row, tile.segments == 1, blockIdx.z, shared.largest[row],
                                             shared.sums[row], lane_index() == 0);
            for (int i = lane_index(); i < call.value_cache.width; i += WARP) {
                to.values[i] = shared_rows[row * call.value_cache.padded_width + i] * to.factor;
            }
        }
    }

    INLINE void run() const {
        const int width = call.value_cache.padded_width;
        // Threads beyond one for each four columns take other positions, as further *slices*.
        const int slices = min(ATTEND_THREADS / (width / 4), 8);
        const int slice = threadIdx.x / (width / 4), column = threadIdx.x % (width / 4) * 4;
        load_queries();
        __syncthreads();

        float outputs[ROWS][4] = {};
        for (int start = tile.start; start < tile.end; start += ATTEND_THREADS) {
            const int count = min(ATTEND_THREADS, tile.end - start);
            const Round round = tile.round_from(start, count, shared.entries);
            if ((int)threadIdx.x < count) call.key_cache.is_f16() ? score<false>(round) : score<true>(round);
            __syncthreads();
            for (int row = warp_index(); row < ROWS; row += ATTEND_WARPS) softmax(row, start, count);
            __syncthreads();
#pragma unroll
            for (int j = 0; j < ROWS * 4; j++) outputs[j / 4][j % 4] *= shared.rescales[j / 4];
            if (slice < slices && !call.value_cache.is_f16()) {
#pragma unroll 2
                for (int i = slice; i < count; i += slices) add_value<true>(outputs, round, i, column);
            } else if (slice < slices) {
#pragma unroll 4
                for (int i = slice; i < count; i += slices) add_value<false>(outputs, round, i, column);
            }
            __syncthreads();
        }
        for (int adding_slice = 0; adding_slice < slices; adding_slice++) {
            if (adding_slice == slice) {
#pragma unroll
                for (int j = 0; j < ROWS * 4; j++) {
                    float& sum = shared_rows[j / 4 * width + column + j % 4];
                    sum = (adding_slice == 0 ? 0.0f : sum) + outputs[j / 4][j % 4];
                }
            }
            __syncthreads();
        }
        store_outputs();
    }
};

template <int ROWS> INLINE void attend_plainly(const AttendArguments& call) {
    __shared__ typename PlainAttention<ROWS>::Shared shared;
    AttentionTile tile = {call};
    if (!tile.find(ROWS, ATTEND_THREADS)) return;
    PlainAttention<ROWS>{call, tile, shared, (float*)dynamic_shared()}.run();
    tile.join_segments();
}
