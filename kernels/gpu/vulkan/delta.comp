#version 460
#extension GL_GOOGLE_include_directive : require
// The gated delta net and Mamba-2, for runs of any length. A block keeps a strip of one head's matrix in
// registers and takes the tokens in order. Eight threads share a column.
#include "common.glsl"

ARGUMENTS(DeltaStepArguments, call);

const int MAX_TAPS = 8, KEY_WIDTH = 128, STRIP = 32;
// The tokens that are convolved at once. Each then has a team for its norms and gates.
const int STEP_TOKENS = 8, TOKEN_LANES = THREADS / STEP_TOKENS;
const int COLUMN_LANES = THREADS / STRIP, LANE_QUADS = KEY_WIDTH / 4 / COLUMN_LANES;

// For each token: its query, its key, and its strip of the values.
shared float convolved[STEP_TOKENS][2 * KEY_WIDTH + STRIP];
shared vec4 queries[STEP_TOKENS][KEY_WIDTH / 4], keys[STEP_TOKENS][KEY_WIDTH / 4],
    decays[STEP_TOKENS][KEY_WIDTH / 4];
// The strength of each token's update, and the dot product of its query with its key.
shared float betas[STEP_TOKENS], products[STEP_TOKENS];

RunPlace run;
int first_row;
// The state that the run starts from. It is 0 at the start of a sequence.
Address before;

Floats row_in(Strided rows, int index) { return Floats(row_at(rows.start, index, rows.stride)); }
bool is_mamba() { return call.net.skips != 0; }
int key_head() { return BLOCK.y / call.net.group_size % call.net.key_heads; }
int row_quads() { return divide_up(call.net.key_width, 4); }
int column_quads() { return divide_up(call.net.value_width, 4); }

// The inputs of a state's last `taps - 1` tokens follow its matrices.
Floats history_of(Address state, int token) {
    return Floats(row_at(state + call.net.value_heads * column_quads() * row_quads() * 64, token,
                         call.net.inputs.width));
}

// The channel of a place in `convolved`, or -1 for padding.
int channel_of(int index) {
    const int column = BLOCK.x * STRIP + index - 2 * KEY_WIDTH;
    if (index >= 2 * KEY_WIDTH)
        return column < call.net.value_width ? call.net.first_value + BLOCK.y * call.net.value_width + column
                                             : -1;
    if (index % KEY_WIDTH >= call.net.key_width) return -1;
    return (index < KEY_WIDTH ? call.net.first_query : call.net.first_key) + key_head() * call.net.key_width +
           index % KEY_WIDTH;
}

// Tokens before the run have negative indices.
float input_at(int channel, int token) {
    if (token >= 0) return row_in(call.net.inputs, first_row + token).at[channel];
    return before != 0 ? history_of(before, token + call.net.taps - 1).at[channel] : 0.0;
}

void convolve(int first, int count) {
    const int taps = call.net.taps;
    for (int index = THREAD; index < 2 * KEY_WIDTH + STRIP; index += THREADS) {
        const int channel = channel_of(index);
        const float bias = channel >= 0 ? float_or(call.net.conv_biases, channel, 0) : 0.0;
        for (int token = 0; token < count; token++) {
            float sum = bias;
            for (int tap = 0; tap < taps && channel >= 0; tap++) {
                sum += input_at(channel, first + token + tap + 1 - taps) *
                       Floats(call.net.weights).at[tap * call.net.inputs.width + channel];
            }
            convolved[token][index] = sum * sigmoid(sum);
        }
    }
}

// Normalizes each token's query and key, and works out its gates. The whole block calls it.
void finish(int first, int count) {
    const int token = THREAD / TOKEN_LANES, quad = THREAD % TOKEN_LANES, head = BLOCK.y,
              width = call.net.key_width;
    vec4 query, key;
    [[unroll]] for (int i = 0; i < 4; i++) {
        query[i] = convolved[token][4 * quad + i];
        key[i] = convolved[token][KEY_WIDTH + 4 * quad + i];
    }
    if (!is_mamba()) {
        query *= inversesqrt((team_sum(dot(query, query), TOKEN_LANES) + call.net.epsilon) * width);
        key *= inversesqrt(team_sum(dot(key, key), TOKEN_LANES) + call.net.epsilon);
    }
    const float product = team_sum(dot(query, key), TOKEN_LANES);
    if (token >= count) return;
    queries[token][quad] = query;
    keys[token][quad] = key;
    Floats alphas = row_in(call.net.alphas, first_row + first + token);
    vec4 decay;
    float time_step = 0;
    if (call.net.rates != 0) {
        time_step = softplus(alphas.at[head] + float_or(call.net.dt_biases, head, 0));
        decay = vec4(exp(float_or(call.net.rates, head, 0) * time_step));
    } else {
        [[unroll]] for (int i = 0; i < 4; i++)
            decay[i] = alphas.at[head * width + min(4 * quad + i, width - 1)];
    }
    decays[token][quad] = decay;
    if (quad > 0) return;
    if (is_mamba()) betas[token] = time_step;
    else betas[token] = sigmoid(row_in(call.net.betas, first_row + first + token).at[head]);
    products[token] = product;
}

vec4 state[LANE_QUADS];

int own_column() { return BLOCK.x * STRIP + THREAD / COLUMN_LANES; }
int own_quad(int i) { return i * COLUMN_LANES + THREAD % COLUMN_LANES; }

// Where a quad of this thread's column is in a state, or -1 if that has none.
int cell_of(int i) {
    const int column = own_column();
    if (column / 4 >= column_quads() || own_quad(i) >= row_quads()) return -1;
    return ((BLOCK.y * column_quads() + column / 4) * row_quads() + own_quad(i)) * 4 + column % 4;
}

void store_state(Address to) {
    [[unroll]] for (int i = 0; i < LANE_QUADS; i++) {
        if (cell_of(i) >= 0) Float4s(to).at[cell_of(i)] = state[i];
    }
}

// Advances this thread's column by one token, and returns its output. The whole block calls it.
float step_column(int token) {
    float recalled = 0, answer = 0;
    [[unroll]] for (int i = 0; i < LANE_QUADS; i++) {
        state[i] *= decays[token][own_quad(i)];
        recalled += dot(keys[token][own_quad(i)], state[i]);
        answer += dot(queries[token][own_quad(i)], state[i]);
    }
    const float value = convolved[token][2 * KEY_WIDTH + THREAD / COLUMN_LANES];
    const float predicted = team_sum(recalled, COLUMN_LANES);
    const float update = betas[token] * (is_mamba() ? value : value - predicted);
    [[unroll]] for (int i = 0; i < LANE_QUADS; i++)
        state[i] += keys[token][own_quad(i)] * update;
    return team_sum(answer, COLUMN_LANES) + products[token] * update +
           float_or(call.net.skips, BLOCK.y, 0) * value;
}

// All the blocks of a run copy its inputs to the checkpoint.
void save_inputs() {
    const int channels = call.net.inputs.width, alphas = call.net.alphas.width,
              width = channels + alphas + call.net.betas.width;
    Floats saved = Floats(row_at(call.saved_inputs, run.sequence * call.saved_tokens, width));
    for (int i = (BLOCK.y * grid.x + BLOCK.x) * THREADS + THREAD; i < run.tokens * width;
         i += grid.x * grid.y * THREADS) {
        const int row = run.first_row + i / width, column = i % width;
        if (column < channels) saved.at[i] = row_in(call.net.inputs, row).at[column];
        else if (column < channels + alphas) saved.at[i] = row_in(call.net.alphas, row).at[column - channels];
        else saved.at[i] = row_in(call.net.betas, row).at[column - channels - alphas];
    }
}

// Writes into a state the channel's history as it is after `tokens` of the run. A cell is read before it is
// replaced.
void store_history(int channel, int tokens, Address to) {
    for (int i = 0; i < call.net.taps - 1; i++) {
        Floats kept = history_of(to, i);
        kept.at[channel] = input_at(channel, tokens - (call.net.taps - 1) + i);
    }
}

void main() {
    run = Runs(call.batch.runs).at[BLOCK.z];
    const bool rolls_back = call.rolls_back != 0, may_roll_back = run.may_roll_back != 0;
    const Address after = row_at(call.net.states, run.sequence, call.net.state_floats);
    const Address saved = row_at(call.saved_states, run.sequence, call.net.state_floats);
    first_row = rolls_back ? run.sequence * call.saved_tokens : run.first_row;
    before = run.position == 0 ? 0ul : rolls_back ? saved : after;
    [[unroll]] for (int i = 0; i < LANE_QUADS; i++)
        state[i] = cell_of(i) >= 0 && before != 0 ? Float4s(before).at[cell_of(i)] : vec4(0);
    if (may_roll_back) store_state(saved);

    const bool has_output = THREAD % COLUMN_LANES == 0 && own_column() < call.net.value_width && !rolls_back;
    for (int first = 0; first < run.tokens; first += STEP_TOKENS) {
        const int count = min(STEP_TOKENS, run.tokens - first);
        barrier();
        convolve(first, count);
        barrier();
        finish(first, count);
        barrier();
        for (int token = 0; token < count; token++) {
            const float value = step_column(token);
            const int head = (first_row + first + token) * call.net.value_heads + BLOCK.y;
            if (has_output)
                Floats(row_at(call.net.output_, head, call.net.value_width)).at[own_column()] = value;
        }
    }
    store_state(after);
    if (may_roll_back) save_inputs();

    // All strips of the value heads that share a key head read its history, so the last of them moves it on.
    const Address readers = call.readers + 4 * (BLOCK.z * call.net.key_heads + key_head());
    const bool is_last_reader = is_last_block(readers, grid.x * (call.net.value_heads / call.net.key_heads));
    for (int index = THREAD; index < 2 * KEY_WIDTH + STRIP; index += THREADS) {
        const int channel = channel_of(index);
        if (channel < 0 || (index < 2 * KEY_WIDTH && !is_last_reader)) continue;
        if (may_roll_back) store_history(channel, 0, saved);
        store_history(channel, run.tokens, after);
    }
}
