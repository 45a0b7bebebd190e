// The gated delta net for long runs, in the WY form. kernels/cpu/src/delta.rs has the equations.
//
// Within a chunk of tokens, the updates U and the outputs O are affine in the state S from before the chunk:
//
//     U = U0 + W S        O = O0 + Q S        next S = decay * S + transposed(K) U
//
// `delta_prepare` works out all but S, for all chunks at once. `delta_scan` then takes the chunks in order,
// with two matrix products for each. Decays are only ever multiplied, and never divided, so a strong one
// underflows to the zero that it should be.
//
// Mamba-2's updates depend neither on the state nor on each other, so its W is zero.
#pragma once
#include "delta_inputs.cuh"

constexpr int CHUNK = 16, CHUNK_THREADS = 256, CHUNK_WARPS = CHUNK_THREADS / WARP;

struct DeltaChunkArguments {
    DeltaNet net;
    RunPlace run;
    // A record for each value head of each chunk. It has the rows of W, of Q and of K, and one row of decays,
    // all of `padded_width`. U0 follows them. O0 waits in the output.
    float* records;
    // The part of the run that this launch takes.
    int first, tokens;
    // The width of a key, as a multiple of 16.
    int padded_width, record_floats;

    INLINE float* record(int chunk, int head) const {
        return records + (u64)(chunk * net.value_heads + head) * record_floats;
    }
    INLINE float* state() const { return net.states + (u64)run.sequence * net.state_floats; }
    INLINE float* output(int chunk, int head) const {
        return net.output + (u64)(run.first_row + first + chunk * CHUNK) * net.output_width() +
               head * net.value_width;
    }
    INLINE Channel channel(int index) const {
        return net.channel(index, run.first_row, run.position == 0 ? nullptr : state());
    }
};

// The first row of each part of a record.
constexpr int W_ROW = 0, Q_ROW = CHUNK, K_ROW = 2 * CHUNK, DECAY_ROW = 3 * CHUNK, U0_ROW = DECAY_ROW + 1;

// Adds up each of four values over the four lanes that are eight apart. Quarter `i` of the warp gets sum `i`.
INLINE float sum_to_quarters(float a, float b, float c, float d) {
    const bool is_high = lane_index() & 16, is_odd = lane_index() & 8;
    const float even = (is_high ? c : a) + __shfl_xor_sync(ALL_LANES, is_high ? a : c, 16);
    const float odd = (is_high ? d : b) + __shfl_xor_sync(ALL_LANES, is_high ? b : d, 16);
    return (is_odd ? odd : even) + __shfl_xor_sync(ALL_LANES, is_odd ? even : odd, 8);
}

// A warp takes two keys through the decays of the later tokens. It leaves in `dots[t][s]` the products of key
// `s` with the key and the query of token `t`, and in the record the keys as they are at the chunk's end.
INLINE void multiply_pairs(const Staged<CHUNK>& staged, float2 (&dots)[CHUNK][CHUNK], float4* record,
                           int quads, bool is_mamba) {
    const int own = 2 * warp_index(), lane = lane_index();
    float4 first = staged.keys[own][lane], second = staged.keys[own + 1][lane];
    for (int token = own; token < CHUNK; token++) {
        const float4 key = is_mamba ? repeated(0) : staged.keys[token][lane];
        const float4 query = staged.queries[token][lane];
        const float4 decays = staged.decays[token][lane];
        if (token > own) first = times(first, decays);
        if (token > own + 1) second = times(second, decays);
        float sum = sum_to_quarters(dot(first, key), dot(first, query), dot(second, key), dot(second, query));
        sum = reduce_lanes<8>(sum, [](float a, float b) { return a + b; });
        if (lane % 8 == 0) ((float*)&dots[token][own])[lane / 8] = sum;
    }
    if (lane >= quads) return;
    record[(K_ROW + own) * quads + lane] = first;
    record[(K_ROW + own + 1) * quads + lane] = second;
}

// The grid is chunks by value heads.
KERNEL(delta_prepare, DeltaChunkArguments, CHUNK_THREADS) {
    __shared__ Staged<CHUNK> staged;
    __shared__ float2 dots[CHUNK][CHUNK];
    const DeltaChunkArguments& call = arguments;
    const DeltaNet& net = call.net;
    const int chunk = blockIdx.x, head = blockIdx.y, width = call.padded_width;
    const int first = call.first + chunk * CHUNK, count = min(CHUNK, call.tokens - chunk * CHUNK);
    float* record = call.record(chunk, head);

    float updates[CHUNK];
    net.convolve(call.channel(net.key_channel(head, threadIdx.x)), first, count, updates);
    float* convolved =
        (float*)(threadIdx.x < KEY_WIDTH ? staged.queries : staged.keys) + threadIdx.x % KEY_WIDTH;
#pragma unroll
    for (int token = 0; token < CHUNK; token++) convolved[token * KEY_WIDTH] = updates[token];
    __syncthreads();
    for (int token = warp_index(); token < CHUNK; token += CHUNK_WARPS) {
        if (token < count) {
            net.finish(staged, token, head, net.gate_inputs(call.run.first_row + first + token, head));
        } else {
            // A token beyond the end changes nothing.
            staged.decays[token][lane_index()] = repeated(1);
            if (lane_index() == 0) staged.betas[token] = 0;
        }
    }
    __syncthreads();
    multiply_pairs(staged, dots, (float4*)record, width / 4, net.is_mamba());
    __syncthreads();

    const float recall = net.is_mamba() ? 0.0f : 1.0f, skip = net.skip(head);
    // By forward substitution, a thread makes one column of W and Q, or one of U0 and O0.
    for (int index = threadIdx.x; index < KEY_WIDTH + net.value_width; index += CHUNK_THREADS) {
        const int column = index - KEY_WIDTH;
        const bool is_key = column < 0;
        if (is_key && index >= width) continue;
        float outputs[CHUNK] = {};
        if (is_key) {
            float decay = 1;
#pragma unroll
            for (int token = 0; token < CHUNK; token++) {
                decay *= ((const float*)staged.decays[token])[index];
                updates[token] = -recall * decay * ((const float*)staged.keys[token])[index];
                outputs[token] = decay * ((const float*)staged.queries[token])[index];
            }
            record[DECAY_ROW * width + index] = decay;
        } else {
            net.convolve(call.channel(net.value_channel(head, column)), first, count, updates);
#pragma unroll
            for (int token = 0; token < CHUNK; token++) outputs[token] = skip * updates[token];
        }
        float* to_updates = record + (is_key ? W_ROW * width + index : U0_ROW * width + column);
        float* to_outputs = is_key ? record + Q_ROW * width + index : call.output(chunk, head) + column;
        const int update_stride = is_key ? width : net.value_width;
        const int output_stride = is_key ? width : net.output_width();
#pragma unroll
        for (int token = 0; token < CHUNK; token++) {
            hold_loads_back();
#pragma unroll
            for (int earlier = 0; earlier < token; earlier++) {
                const float2 products = dots[token][earlier];
                updates[token] -= products.x * updates[earlier];
                outputs[token] += products.y * updates[earlier];
            }
            updates[token] *= staged.betas[token];
            outputs[token] += dots[token][token].y * updates[token];
            to_updates[token * update_stride] = updates[token];
            if (is_key || token < count) to_outputs[token * output_stride] = outputs[token];
        }
    }
}

// The quads from one row to the next in shared memory. The eight that half a warp loads then lie in different
// banks.
constexpr int PITCH = KEY_QUADS + 2;

// What a thread of the scan loads of a chunk, while it works on the chunk before.
struct Fetched {
    // Its share of W, Q and K.
    float4 rows[3 * CHUNK / CHUNK_WARPS];
    float4 decays;
    // The values of U0 or O0 that its sums are added to.
    float starts[4];
};

// A thread multiplies four rows of `left`, two apart, with four columns, four apart, over a quarter of the
// depth. It ends with the whole sums of one of those columns: the one with the number of its quarter of the
// warp.
INLINE void multiply_state(const float4 (*left)[PITCH], const float4 (*columns)[PITCH], int quads,
                           float (&sums)[4]) {
    float parts[4][4] = {};
#pragma unroll 2
    for (int quad = lane_index() / 8; quad < quads; quad += 4) {
        float4 right[4];
#pragma unroll
        for (int j = 0; j < 4; j++) right[j] = columns[4 * j][quad];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float4 row = left[2 * i][quad];
#pragma unroll
            for (int j = 0; j < 4; j++) {
                float& part = parts[i][j];
                part += row.x * right[j].x, part += row.y * right[j].y;
                part += row.z * right[j].z, part += row.w * right[j].w;
            }
        }
    }
#pragma unroll
    for (int i = 0; i < 4; i++)
        sums[i] += sum_to_quarters(parts[i][0], parts[i][1], parts[i][2], parts[i][3]);
}

// The grid is strips by value heads. A thread holds four rows of four columns of the strip.
KERNEL_WITH_BLOCKS(delta_scan, DeltaChunkArguments, CHUNK_THREADS, 1) {
    __shared__ float4 left[2 * CHUNK][PITCH], columns[STRIP][PITCH], keys[CHUNK][KEY_QUADS];
    __shared__ float4 updates[CHUNK][STRIP / 4];
    const DeltaChunkArguments& call = arguments;
    const DeltaNet& net = call.net;
    const int head = blockIdx.y, warp = warp_index(), lane = lane_index(), quads = call.padded_width / 4;

    const int row_quad = warp % 2 * 16 + lane / 2, column_quad = warp / 2 * 2 + lane % 2;
    const int first_column = blockIdx.x * STRIP + 4 * column_quad;
    const bool has_state = row_quad < net.row_quads() && first_column < net.value_width;
    const bool is_start = call.run.position + call.first == 0;
    float4* cells = (float4*)call.state() + net.cell(head, row_quad, first_column);
    float4 state[4];
#pragma unroll
    for (int j = 0; j < 4; j++) state[j] = has_state && !is_start ? cells[j] : repeated(0);

    // The first four warps make the updates, and the others the outputs.
    const int left_row = warp / 2 * 8 + lane % 2, tile_column = warp % 2 * 16 + lane / 2 % 4;
    const int own_token = left_row % CHUNK, own_column = tile_column + lane / 8 * 4;
    const int column = blockIdx.x * STRIP + own_column;
    const bool makes_updates = left_row < CHUNK;
    const auto exists = [&](int chunk, int i) {
        return column < net.value_width && chunk * CHUNK + own_token + 2 * i < call.tokens;
    };
    const auto fetch = [&](int chunk) {
        Fetched fetched;
        const float4* record = (const float4*)call.record(chunk, head);
#pragma unroll
        for (int i = 0; i < 3 * CHUNK / CHUNK_WARPS; i++) {
            fetched.rows[i] =
                lane < quads ? __ldg(record + (i * CHUNK_WARPS + warp) * quads + lane) : repeated(0);
        }
        fetched.decays = row_quad < quads ? __ldg(record + DECAY_ROW * quads + row_quad) : repeated(0);
        const float* starts =
            makes_updates ? (const float*)(record + U0_ROW * quads) : call.output(chunk, head);
        const int stride = makes_updates ? net.value_width : net.output_width();
#pragma unroll
        for (int i = 0; i < 4; i++) {
            fetched.starts[i] = exists(chunk, i) ? starts[(own_token + 2 * i) * stride + column] : 0.0f;
        }
        return fetched;
    };

    const int chunks = divide_up(call.tokens, CHUNK);
    Fetched next = fetch(0);
    for (int chunk = 0; chunk < chunks; chunk++) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            left[i * CHUNK_WARPS + warp][lane] = next.rows[i];
            columns[4 * column_quad + i][row_quad] = state[i];
            state[i] = times(state[i], next.decays);
        }
        __syncthreads();
        keys[warp][lane] = next.rows[4], keys[CHUNK_WARPS + warp][lane] = next.rows[5];
        float sums[4] = {next.starts[0], next.starts[1], next.starts[2], next.starts[3]};
        if (chunk + 1 < chunks) next = fetch(chunk + 1);

        multiply_state(left + left_row, columns + tile_column, quads, sums);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int token = own_token + 2 * i;
            if (makes_updates) ((float*)updates[token])[own_column] = sums[i];
            else if (exists(chunk, i))
                call.output(chunk, head)[token * net.output_width() + column] = sums[i];
        }
        __syncthreads();
        if (!has_state) continue;
#pragma unroll
        for (int token = 0; token < CHUNK; token++) {
            const float4 key = keys[token][row_quad], update = updates[token][column_quad];
            add_scaled(state[0], key, update.x), add_scaled(state[1], key, update.y);
            add_scaled(state[2], key, update.z), add_scaled(state[3], key, update.w);
        }
    }
#pragma unroll
    for (int j = 0; j < 4; j++) {
        if (has_state) cells[j] = state[j];
    }

    // At the end of the run, nothing reads the old history any more.
    if (call.first + call.tokens < (int)call.run.tokens) return;
    const int thread = (blockIdx.y * gridDim.x + blockIdx.x) * CHUNK_THREADS + threadIdx.x;
    for (int index = thread; index < net.channels(); index += gridDim.x * gridDim.y * CHUNK_THREADS) {
        net.store_history(call.channel(index), call.run.tokens, call.state());
    }
}
