// The gated delta net, as src/backend/sequence/delta_net.rs describes it.
//
// `convolve` prepares every token at once. `delta_net` then walks the tokens in order with the state in
// registers, so that a batch of any length reads and writes the state once.
#pragma once
#include "common.cuh"

constexpr int DELTA_THREADS = 128;
// The lanes that share a column of a head's matrix, and the rows that each of them holds.
constexpr int COLUMN_LANES = 4, LANE_ROWS = 32;

struct DeltaArguments {
    const float *inputs, *alphas, *betas;
    float *convolved, *output;
    // Without `rates`, the alphas are the decays themselves, one for each row of each head's matrix.
    const float *weights, *rates, *dt_biases;
    // The inputs of the last `taps - 1` tokens, and [value head][row / 4][column][row % 4].
    float *history, *matrices;
    int key_heads, value_heads, key_width, value_width, taps, tokens;
    // Whether the state counts as zero.
    int is_start;
    float epsilon;

    INLINE int channels() const { return 2 * key_heads * key_width + value_heads * value_width; }

    // Tokens before this batch have negative indices.
    INLINE float input_at(int token, int channel) const {
        if (token >= 0) return inputs[(u64)token * channels() + channel];
        return is_start ? 0.0f : history[(token + taps - 1) * channels() + channel];
    }
};

// The grid is tokens by runs of heads, and a warp takes one head of queries, keys or values.
KERNEL(convolve, DeltaArguments, DELTA_THREADS) {
    const DeltaArguments& call = arguments;
    const int head = blockIdx.y * (DELTA_THREADS / WARP) + warp_index(),
              value_head = head - 2 * call.key_heads;
    if (value_head >= call.value_heads) return;
    const int width = value_head < 0 ? call.key_width : call.value_width;
    const int start =
        value_head < 0 ? head * width : 2 * call.key_heads * call.key_width + value_head * width;
    float *out = call.convolved + (u64)blockIdx.x * call.channels(), squares = 0;
    for (int channel = start + lane_index(); channel < start + width; channel += WARP) {
        float sum = 0;
        for (int tap = 0; tap < call.taps; tap++) {
            sum += call.input_at((int)blockIdx.x + tap + 1 - call.taps, channel) *
                   call.weights[tap * call.channels() + channel];
        }
        out[channel] = sum *= sigmoid(sum);
        squares += sum * sum;
    }
    if (value_head >= 0) return;
    const float factor = rsqrtf((warp_sum(squares) + call.epsilon) * (head < call.key_heads ? width : 1));
    for (int channel = start + lane_index(); channel < start + width; channel += WARP) out[channel] *= factor;
}

// The grid is value heads by runs of columns. Its threads also move the history on, which `convolve` could
// not while other blocks were reading it.
KERNEL(delta_net, DeltaArguments, DELTA_THREADS) {
    const DeltaArguments& call = arguments;
    const int head = blockIdx.x, channels = call.channels(), part = threadIdx.x % COLUMN_LANES;
    for (int channel = (blockIdx.y * gridDim.x + head) * DELTA_THREADS + threadIdx.x; channel < channels;
         channel += gridDim.x * gridDim.y * DELTA_THREADS) {
        for (int back = call.taps - 1; back > 0; back--) {
            call.history[(call.taps - 1 - back) * channels + channel] =
                call.input_at(call.tokens - back, channel);
        }
    }

    // Lanes beyond the last column take part in the shuffles, and hold no rows.
    const int column = (blockIdx.y * DELTA_THREADS + threadIdx.x) / COLUMN_LANES;
    const int rows = column < call.value_width ? divide_up(call.key_width - part, COLUMN_LANES) : 0;
    const int stride = call.value_width * COLUMN_LANES;
    float* cells = call.matrices + (u64)head * divide_up(call.key_width, COLUMN_LANES) * stride +
                   column * COLUMN_LANES + part;
    const auto add = [](float a, float b) { return a + b; };
    float state[LANE_ROWS];
#pragma unroll
    for (int i = 0; i < LANE_ROWS; i++) state[i] = i < rows && !call.is_start ? cells[i * stride] : 0.0f;

    for (int token = 0; token < call.tokens; token++) {
        const float* row = call.convolved + (u64)token * channels;
        const float* query = row + head % call.key_heads * call.key_width + part;
        const float* key = query + call.key_heads * call.key_width;
        const u64 at = (u64)token * call.value_heads + head;
        float decay = 1;
        if (call.rates) {
            decay = expf(call.rates[head] * softplus(call.alphas[at] + call.dt_biases[head]));
        } else {
#pragma unroll
            for (int i = 0; i < LANE_ROWS; i++) {
                if (i < rows) state[i] *= call.alphas[at * call.key_width + i * COLUMN_LANES + part];
            }
        }
        const float value =
            rows ? row[2 * call.key_heads * call.key_width + head * call.value_width + column] : 0.0f;
        float keys[LANE_ROWS], read = 0, output = 0;
#pragma unroll
        for (int i = 0; i < LANE_ROWS; i++) {
            keys[i] = i < rows ? key[i * COLUMN_LANES] : 0.0f;
            read += keys[i] * state[i];
        }
        const float update =
            sigmoid(call.betas[at]) * (value - decay * reduce_lanes<COLUMN_LANES>(read, add));
#pragma unroll
        for (int i = 0; i < LANE_ROWS; i++) {
            state[i] = decay * state[i] + keys[i] * update;
            if (i < rows) output += query[i * COLUMN_LANES] * state[i];
        }
        output = reduce_lanes<COLUMN_LANES>(output, add);
        if (rows && part == 0) call.output[at * call.value_width + column] = output;
    }
#pragma unroll
    for (int i = 0; i < LANE_ROWS; i++) {
        if (i < rows) cells[i * stride] = state[i];
    }
}
