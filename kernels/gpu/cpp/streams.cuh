// Hyper-connections, as src/backend/ops.rs describes them. A token's streams lie side by side.
#pragma once
#include "common.cuh"

constexpr int STREAM_THREADS = 256;
constexpr int MAX_STREAMS = 8;

struct SinkhornArguments {
    float* rows;
    const float* biases;
    float scales[3], epsilon;
    int streams, width, iterations, unused;
};

// A warp takes one token, and a lane one row or one column of its mixing matrix.
KERNEL(sinkhorn, SinkhornArguments, WARP) {
    __shared__ float square[MAX_STREAMS * MAX_STREAMS];
    const SinkhornArguments& call = arguments;
    const int count = call.streams, lane = lane_index();
    float* row = call.rows + (u64)blockIdx.x * call.width;
    for (int i = lane; i < call.width; i += WARP) {
        if (i < count) row[i] = sigmoid(row[i] * call.scales[0] + call.biases[i]) + call.epsilon;
        else if (i < 2 * count) row[i] = 2 * sigmoid(row[i] * call.scales[1] + call.biases[i]);
        else square[i - 2 * count] = row[i] * call.scales[2] + call.biases[i];
    }
    if (call.width == count) return;
    __syncwarp();
    const int own = lane < count ? count : 0;
    float largest = -3e38f, total = 0;
    for (int i = 0; i < own; i++) largest = fmaxf(largest, square[lane * count + i]);
    for (int i = 0; i < own; i++)
        total += square[lane * count + i] = expf(square[lane * count + i] - largest);
    for (int i = 0; i < own; i++) square[lane * count + i] = square[lane * count + i] / total + call.epsilon;
    for (int half_iteration = 0; half_iteration < 2 * call.iterations - 1; half_iteration++) {
        const int start = half_iteration % 2 ? lane * count : lane, step = half_iteration % 2 ? 1 : count;
        float sum = call.epsilon;
        __syncwarp();
        for (int i = 0; i < own; i++) sum += square[start + i * step];
        for (int i = 0; i < own; i++) square[start + i * step] /= sum;
    }
    __syncwarp();
    for (int i = lane; i < count * count; i += WARP) row[2 * count + i] = square[i];
}

struct WeighArguments {
    const float* streams;
    float* weights;
    Norm norm;
    // There are no more streams than a block has threads.
    int count, all_streams;
};

// A block takes one token. Each thread keeps a running softmax of all scores, and the score of one stream.
KERNEL(weigh_streams, WeighArguments, STREAM_THREADS) {
    const WeighArguments& call = arguments;
    const int width = call.norm.length, own = threadIdx.x;
    float own_score = 0, largest = -3e38f, total = 0;
    for (int stream = 0; stream < call.count; stream++) {
        const float* values = call.streams + ((u64)blockIdx.x * call.all_streams + stream) * width;
        float sum = 0;
        for (int i = own; i < width; i += STREAM_THREADS) sum += values[i] * call.norm.weights[i];
        // Each sum over the block uses the same shared memory.
        const float factor = block_norm_factor(values, call.norm);
        __syncthreads();
        const float score = block_sum(sum) * factor;
        __syncthreads();
        if (stream == own) own_score = score;
        const float next = fmaxf(largest, score);
        total = total * expf(largest - next) + expf(score - next);
        largest = next;
    }
    if (own >= call.all_streams) return;
    call.weights[(u64)blockIdx.x * call.all_streams + own] =
        own < call.count ? expf(own_score - largest) / total : 0.0f;
}

struct StreamArguments {
    // `single` is what is gathered, or what is scattered.
    float *streams, *single;
    // Null for a mean.
    const float* weights;
    int count, width, weight_stride, has_matrix;
};

// For both, the grid is tokens by runs of columns.
KERNEL(gather_streams, StreamArguments, STREAM_THREADS) {
    const StreamArguments& call = arguments;
    const u64 token = blockIdx.x, column = blockIdx.y * STREAM_THREADS + threadIdx.x;
    if (column >= (u64)call.width) return;
    float sum = 0;
    for (int i = 0; i < call.count; i++) {
        const float weight = call.weights ? call.weights[token * call.weight_stride + i] : 1.0f / call.count;
        sum += weight * call.streams[(token * call.count + i) * call.width + column];
    }
    call.single[token * call.width + column] = sum;
}

KERNEL(scatter_streams, StreamArguments, STREAM_THREADS) {
    const StreamArguments& call = arguments;
    const u64 token = blockIdx.x, column = blockIdx.y * STREAM_THREADS + threadIdx.x;
    if (column >= (u64)call.width) return;
    const float* weights = call.weights + token * call.weight_stride;
    float *cells = call.streams + token * call.count * call.width + column, before[MAX_STREAMS];
#pragma unroll
    for (int i = 0; i < MAX_STREAMS; i++) before[i] = i < call.count ? cells[i * call.width] : 0.0f;
    for (int to = 0; to < call.count; to++) {
        float sum = call.has_matrix ? 0.0f : cells[to * call.width];
#pragma unroll
        for (int i = 0; i < MAX_STREAMS; i++) {
            if (call.has_matrix && i < call.count) sum += before[i] * weights[(1 + i) * call.count + to];
        }
        cells[to * call.width] = sum + weights[to] * call.single[token * call.width + column];
    }
}
