// What the two forms of the delta net share: the layout of the state, the convolution, the L2 norms and the
// gates. src/backend/sequence/delta_net.rs describes the operation, and how Mamba-2 differs.
#pragma once
#include "common.cuh"

constexpr int MAX_TAPS = 8;
// Keys are padded with zeros to this width, at which each lane of a warp has four values: a quad.
constexpr int KEY_WIDTH = 128, KEY_QUADS = KEY_WIDTH / 4;
// The columns of a head's matrix that one block advances. Columns do not depend on each other.
constexpr int STRIP = 32;

INLINE void add_scaled(float4& sums, float4 values, float scale) {
    sums.x += values.x * scale, sums.y += values.y * scale;
    sums.z += values.z * scale, sums.w += values.w * scale;
}

// A row for each token.
struct Strided {
    const float* start;
    u32 stride, width;

    INLINE const float* row(u32 index) const { return start + (u64)index * stride; }
};

// One channel of the convolution over one run.
struct Channel {
    // Both start at this channel. `history` is null at the start of a sequence.
    const float *inputs, *history;
    int index;
};

// What one lane needs for the gates of one token and head. It is loaded ahead of its use.
struct GateInputs {
    float4 alphas;
    float beta;
};

// Some tokens of one head, in shared memory.
template <int TOKENS> struct Staged {
    float4 queries[TOKENS][KEY_QUADS], keys[TOKENS][KEY_QUADS], decays[TOKENS][KEY_QUADS];
    // The strength of each token's update, and the dot product of its query with its key.
    float betas[TOKENS], products[TOKENS];
};

struct DeltaNet {
    Strided inputs, alphas, betas;
    // Without `rates`, the alphas are the decays themselves, one for each row of each head's matrix.
    const float *weights, *rates, *dt_biases;
    // Only Mamba-2 has these.
    const float *conv_biases, *skips;
    // A sequence's state is its matrices, [value head][column / 4][row / 4][column % 4][row % 4], and then
    // the history: the inputs of its last `taps - 1` tokens.
    float *states, *output;
    int state_floats, key_heads, value_heads, key_width, value_width, taps;
    // The value heads in a row that share a key head, and the channels at which the three parts start.
    int group_size, first_query, first_key, first_value;
    float epsilon;
    int unused;

    INLINE bool is_mamba() const { return skips != nullptr; }
    INLINE float skip(int head) const { return is_mamba() ? skips[head] : 0.0f; }
    INLINE int key_head(int head) const { return head / group_size % key_heads; }
    INLINE int channels() const { return inputs.width; }
    INLINE int output_width() const { return value_heads * value_width; }
    INLINE int row_quads() const { return divide_up(key_width, 4); }
    INLINE int column_quads() const { return divide_up(value_width, 4); }
    INLINE int history_start() const { return value_heads * column_quads() * row_quads() * 16; }

    // Where four rows of a column are, counted in quads.
    INLINE int cell(int head, int row_quad, int column) const {
        return ((head * column_quads() + column / 4) * row_quads() + row_quad) * 4 + column % 4;
    }

    // The channel of a value head's query, for an `index` below KEY_WIDTH, and then of its key. It is -1 for
    // padding.
    INLINE int key_channel(int head, int index) const {
        if (index % KEY_WIDTH >= key_width) return -1;
        return (index < KEY_WIDTH ? first_query : first_key) + key_head(head) * key_width + index % KEY_WIDTH;
    }

    INLINE int value_channel(int head, int column) const {
        return column < value_width ? first_value + head * value_width + column : -1;
    }

    // `state` is null at the start of a sequence.
    INLINE Channel channel(int index, u32 first_row, const float* state) const {
        return {inputs.row(first_row) + index, state ? state + history_start() + index : nullptr, index};
    }

    // Tokens before the run have negative indices.
    INLINE float input_at(const Channel& channel, int token) const {
        if (token >= 0) return channel.inputs[(u64)token * inputs.stride];
        return channel.history ? channel.history[(token + taps - 1) * channels()] : 0.0f;
    }

    // The convolution and SiLU of `count` tokens from `first` on. Further results are zero, as are those of
    // padding.
    template <int TOKENS>
    INLINE void convolve(const Channel& channel, int first, int count, float (&results)[TOKENS]) const {
        constexpr int LEAD = MAX_TAPS - 1;
        const bool is_padding = channel.index < 0;
        const float bias = is_mamba() && !is_padding ? __ldg(conv_biases + channel.index) : 0.0f;
        float by_age[MAX_TAPS], window[LEAD + TOKENS];
#pragma unroll
        for (int age = 0; age < MAX_TAPS; age++) {
            const bool exists = !is_padding && age < taps;
            by_age[age] = exists ? __ldg(weights + (taps - 1 - age) * channels() + channel.index) : 0.0f;
        }
#pragma unroll
        for (int token = -LEAD; token < TOKENS; token++) {
            const bool exists = !is_padding && -token < taps && token < count;
            window[LEAD + token] = exists ? input_at(channel, first + token) : 0.0f;
        }
#pragma unroll
        for (int token = 0; token < TOKENS; token++) {
            results[token] = 0;
            if (token >= count) continue;
            float sum = bias;
#pragma unroll
            for (int age = LEAD; age >= 0; age--) sum += window[LEAD + token - age] * by_age[age];
            results[token] = sum * sigmoid(sum);
        }
    }

    // Writes into `state` the channel's history as it is after `tokens` of the run.
    INLINE void store_history(const Channel& channel, int tokens, float* state) const {
        float kept[MAX_TAPS - 1];
#pragma unroll
        for (int i = 0; i < MAX_TAPS - 1; i++) {
            kept[i] = i < taps - 1 ? input_at(channel, tokens - (taps - 1) + i) : 0.0f;
        }
#pragma unroll
        for (int i = 0; i < MAX_TAPS - 1; i++) {
            if (i < taps - 1) state[history_start() + i * channels() + channel.index] = kept[i];
        }
    }

    INLINE GateInputs gate_inputs(u32 row, int head) const {
        if (rates) return {repeated(alphas.row(row)[head]), is_mamba() ? 0.0f : betas.row(row)[head]};
        const auto at = [&](int i) {
            return alphas.row(row)[head * key_width + min(4 * lane_index() + i, key_width - 1)];
        };
        return {make_float4(at(0), at(1), at(2), at(3)), betas.row(row)[head]};
    }

    // A warp normalizes a token's query and key, which have been convolved, and adds its gates.
    template <int TOKENS>
    INLINE void finish(Staged<TOKENS>& staged, int token, int head, const GateInputs& gates) const {
        const int lane = lane_index();
        const float4 query = staged.queries[token][lane], key = staged.keys[token][lane];
        const float query_squares = warp_sum(dot(query, query)), key_squares = warp_sum(dot(key, key));
        const float query_factor = is_mamba() ? 1.0f : rsqrtf((query_squares + epsilon) * key_width);
        const float key_factor = is_mamba() ? 1.0f : rsqrtf(key_squares + epsilon);
        const float product = warp_sum(dot(query, key)) * query_factor * key_factor;
        staged.queries[token][lane] = times(query, repeated(query_factor));
        staged.keys[token][lane] = times(key, repeated(key_factor));

        const float step = rates ? softplus(gates.alphas.x + dt_biases[head]) : 0.0f;
        staged.decays[token][lane] = rates ? repeated(expf(rates[head] * step)) : gates.alphas;
        if (lane > 0) return;
        staged.betas[token] = is_mamba() ? step : sigmoid(gates.beta);
        staged.products[token] = product;
    }
};
