// The gated delta net and Mamba-2 for runs of a few tokens, all in one launch. delta_chunks.cuh has the form
// for long runs.
//
// A block keeps a strip of one head's matrix in registers and takes the tokens in order, so the state is read
// once and written once. Eight lanes share a column. A ninth warp holds no state, and convolves the strip's
// values.
#pragma once
#include "delta_chunks.cuh"

constexpr int STATE_WARPS = STRIP / 4, STEP_THREADS = (STATE_WARPS + 1) * WARP;
// The tokens that are convolved at once. Each has a warp for its norms and gates.
constexpr int STEP_TOKENS = STATE_WARPS;
// The lanes that share a column, and the quads of it that each of them holds.
constexpr int COLUMN_LANES = 8, LANE_QUADS = KEY_QUADS / COLUMN_LANES;

struct DeltaStepArguments {
    DeltaNet net;
    BatchView batch;
    // The checkpoints. For each sequence, the inputs have `saved_tokens` rows, each with the inputs, alphas
    // and betas.
    float *saved_states, *saved_inputs;
    // For each run and key head: the blocks that have read the history. They are zero between launches.
    u32* readers;
    u32 saved_tokens;
    // A longer run is left to the chunked form, unless it may be rolled back.
    u32 longest_run;
    // Whether the runs start from their checkpoints. The net's inputs are then the saved ones, and it has no
    // output.
    int rolls_back, unused;
};

// All the blocks of a run copy its inputs to the checkpoint.
INLINE void save_inputs(const DeltaStepArguments& call, const RunPlace& run) {
    const DeltaNet& net = call.net;
    const u32 channels = net.channels(), width = channels + net.alphas.width + net.betas.width;
    const u32 thread = (blockIdx.y * gridDim.x + blockIdx.x) * STEP_THREADS + threadIdx.x;
    float* saved = call.saved_inputs + (u64)run.sequence * call.saved_tokens * width;
    for (u32 i = thread; i < run.tokens * width; i += gridDim.x * gridDim.y * STEP_THREADS) {
        const u32 row = run.first_row + i / width, column = i % width, alpha = column - channels;
        if (column < channels) saved[i] = net.inputs.row(row)[column];
        else if (alpha < net.alphas.width) saved[i] = net.alphas.row(row)[alpha];
        else saved[i] = net.betas.row(row)[alpha - net.alphas.width];
    }
}

// Advances a column by one token, and returns its output. The lanes that share it are four apart.
INLINE float step_column(float4 (&state)[LANE_QUADS], const Staged<STEP_TOKENS>& staged, int token,
                         float value, bool is_mamba) {
    float4 keys[LANE_QUADS];
    float recalled = 0, answer = 0;
#pragma unroll
    for (int i = 0; i < LANE_QUADS; i++) {
        const int quad = i * COLUMN_LANES + lane_index() / 4;
        state[i] = times(state[i], staged.decays[token][quad]);
        keys[i] = staged.keys[token][quad];
        recalled += dot(keys[i], state[i]);
        answer += dot(staged.queries[token][quad], state[i]);
    }
#pragma unroll
    for (int distance = 4; distance < WARP; distance *= 2) {
        recalled += __shfl_xor_sync(ALL_LANES, recalled, distance);
        answer += __shfl_xor_sync(ALL_LANES, answer, distance);
    }
    const float update = staged.betas[token] * (is_mamba ? value : value - recalled);
#pragma unroll
    for (int i = 0; i < LANE_QUADS; i++) add_scaled(state[i], keys[i], update);
    return answer + staged.products[token] * update;
}

// The grid is strips by value heads by runs.
KERNEL(delta_steps, DeltaStepArguments, STEP_THREADS) {
    __shared__ Staged<STEP_TOKENS> staged;
    __shared__ float values[STEP_TOKENS][STRIP];
    __shared__ int is_last_reader;
    const DeltaStepArguments& call = arguments;
    const DeltaNet& net = call.net;
    const RunPlace run = call.batch.runs[blockIdx.z];
    if (run.tokens > call.longest_run && !run.may_roll_back) return;

    const int head = blockIdx.y, warp = warp_index(), lane = lane_index(), tokens = run.tokens;
    const u32 first_row = call.rolls_back ? run.sequence * call.saved_tokens : run.first_row;
    float* after = net.states + (u64)run.sequence * net.state_floats;
    float* saved = call.saved_states + (u64)run.sequence * net.state_floats;
    const float* before = run.position == 0 ? nullptr : call.rolls_back ? saved : after;

    const int first_column = blockIdx.x * STRIP + 4 * warp, column = first_column + lane % 4;
    const bool has_state = warp < STATE_WARPS && first_column < net.value_width;
    const int first_cell = net.cell(head, lane / 4, column);
    const auto holds = [&](int i) { return has_state && i * COLUMN_LANES + lane / 4 < net.row_quads(); };
    float4 state[LANE_QUADS];
#pragma unroll
    for (int i = 0; i < LANE_QUADS; i++) {
        state[i] = holds(i) && before ? ((const float4*)before)[first_cell + i * WARP] : repeated(0);
    }
    const auto store_state = [&](float* to) {
#pragma unroll
        for (int i = 0; i < LANE_QUADS; i++) {
            if (holds(i)) ((float4*)to)[first_cell + i * WARP] = state[i];
        }
    };

    const bool is_value = warp == STATE_WARPS;
    const int index =
        is_value ? net.value_channel(head, blockIdx.x * STRIP + lane) : net.key_channel(head, threadIdx.x);
    const Channel channel = net.channel(index, first_row, before);
    float* convolved = is_value                  ? &values[0][lane]
                       : threadIdx.x < KEY_WIDTH ? (float*)staged.queries + threadIdx.x
                                                 : (float*)staged.keys + (threadIdx.x - KEY_WIDTH);
    const float skip = net.skip(head);
    for (int first = 0; first < tokens; first += STEP_TOKENS) {
        const int count = min(STEP_TOKENS, tokens - first);
        const GateInputs gates =
            warp < count ? net.gate_inputs(first_row + first + warp, head) : GateInputs{};
        float results[STEP_TOKENS];
        net.convolve(channel, first, count, results);
        if (first > 0) __syncthreads();
#pragma unroll
        for (int token = 0; token < STEP_TOKENS; token++) {
            if (token < count) convolved[token * (is_value ? STRIP : KEY_WIDTH)] = results[token];
        }
        __syncthreads();
        if (warp < count) net.finish(staged, warp, head, gates);
        if (first == 0 && run.may_roll_back) store_state(saved);
        __syncthreads();
        for (int token = 0; has_state && token < count; token++) {
            const float value = values[token][4 * warp + lane % 4];
            const float output = step_column(state, staged, token, value, net.is_mamba()) + skip * value;
            if (lane >= 4 || column >= net.value_width || call.rolls_back) continue;
            net.output[(u64)(first_row + first + token) * net.output_width() + head * net.value_width +
                       column] = output;
        }
    }
    store_state(after);

    // All strips of the value heads that share a key head read its history, so the last of them moves it on.
    if (is_value && lane == 0) {
        const u32 last = gridDim.x * (net.value_heads / net.key_heads) - 1;
        __threadfence();
        is_last_reader =
            atomicInc(call.readers + blockIdx.z * net.key_heads + net.key_head(head), last) == last;
        __threadfence();
    }
    if (run.may_roll_back) save_inputs(call, run);
    __syncthreads();
    if (index < 0 || !(is_value || is_last_reader)) return;
    if (run.may_roll_back) net.store_history(channel, 0, saved);
    net.store_history(channel, tokens, after);
}
