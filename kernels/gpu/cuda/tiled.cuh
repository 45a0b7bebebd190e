// Matrices times many tokens: the kernels of prefill, for dense matrices and for experts alike.
//
// A block takes 128 rows and one *task*: up to 64 tokens of one matrix. It unpacks 128 columns at a time to
// bytes in shared memory, beside the tokens' own. Its eight warps each take 32 rows by 32 tokens, as 2 x 4
// fragments of 16 x 8. In each fragment a lane has the four cells that `mma_16x8x16` gives it, on every path.
#pragma once
#include "formats.cuh"

constexpr int TILE_ROWS = 128, TILE_TOKENS = 64, TILE_GROUPS = 4, TILE_THREADS = 256;
constexpr int PREPARE_THREADS = 128;

struct __align__(16) Task {
    // The offset of the expert's slot in the slab.
    u64 offset;
    // Its rows of the output.
    u32 first_row;
    u16 count, expert;
};

struct Tasks {
    // If it is null, the tasks are consecutive runs of `tokens` rows of a dense matrix.
    const Task* list;
    int tokens, unused;

    INLINE Task operator[](int index) const {
        if (list) return list[index];
        return {0, (u32)index * TILE_TOKENS, (u16)min(TILE_TOKENS, tokens - index * TILE_TOKENS), 0};
    }
};

struct PrepareArguments {
    Tasks tasks;
    float* values;
    // If it is not null, `values` are gates, and are joined with these.
    const float* ups;
    Activation activation;
    // If it is not null, it gets them in 8 bits.
    Quantized* groups;
    int width, unused;
};

// Makes rows ready for a multiplication. A block takes one row.
KERNEL(prepare, PrepareArguments, PREPARE_THREADS) {
    const Task task = arguments.tasks[blockIdx.x / TILE_TOKENS];
    if (blockIdx.x % TILE_TOKENS >= task.count) return;
    const u64 row = task.first_row + blockIdx.x % TILE_TOKENS, width = arguments.width;
    float* values = arguments.values + row * width;
    if (arguments.ups) {
        const float* ups = arguments.ups + row * width;
        for (int i = threadIdx.x; i < (int)width; i += PREPARE_THREADS)
            values[i] = arguments.activation(values[i], ups[i]);
        __syncthreads();
    }
    if (!arguments.groups) return;
    quantize_row(width, arguments.groups + row * (width / GROUP),
                 [&](int i) { return *(const float4*)(values + i); });
}

// The grid's z is heads: each has a matrix, after that of the one before, and a row of each token.
struct MultiplyArguments {
    const u8* slab;
    Matrix matrix;
    Tasks tasks;
    // For each row of the output, its row of the input. If it is null, they are the same.
    const u32* input_rows;
    const float* values;
    const Quantized* groups;
    // Null, or that of each expert in turn.
    const float* bias;
    float* output;
    float scale;
    // The floats from one row of the output to the next.
    u32 stride;
};

// One row's or one token's part of a tile. The padding puts the eight rows of a fragment in different banks.
template <class Part> struct __align__(16) Line {
    union {
        Part groups[TILE_GROUPS];
        float values[GROUP];
    };
    int padding[4];
};

struct Tile {
    Line<Group> rows[TILE_ROWS];
    Line<Quantized> tokens[TILE_TOKENS];
};

// A lane's cells: 4 rows by 8 tokens.
template <class Value> using Cells = Value[2][4][4];

INLINE int cell_row(int fragment, int cell) {
    return warp_index() % 4 * 32 + fragment * 16 + cell / 2 * 8 + lane_index() / 4;
}

INLINE int first_token(int fragment) { return warp_index() / 4 * 32 + fragment * 8; }
INLINE int cell_token(int fragment, int cell) {
    return first_token(fragment) + lane_index() % 4 * 2 + cell % 2;
}

// Calls `work(row fragment, token fragment, cell)`.
template <class Work> INLINE void each_cell(Work work) {
#pragma unroll
    for (int index = 0; index < 32; index++) work(index / 16, index / 4 % 4, index % 4);
}

// The integer products over WORDS words of one group, from `first` on.
template <bool TENSOR_CORES, int WORDS>
INLINE void dot_cells(Cells<int>& dots, const Tile& tile, int group, int first) {
    each_cell([&](int m, int n, int cell) { dots[m][n][cell] = 0; });
    if constexpr (TENSOR_CORES) {
        const int word = first + lane_index() % 4;
#pragma unroll
        for (int index = 0; index < 8; index++) {
            const int m = index / 4, n = index % 4;
            const int* upper = tile.rows[cell_row(m, 0)].groups[group].codes + word;
            const int* lower = tile.rows[cell_row(m, 2)].groups[group].codes + word;
            const int* token = tile.tokens[first_token(n) + lane_index() / 4].groups[group].codes + word;
            if constexpr (WORDS == 8) {
                mma_16x8x32(dots[m][n], upper[0], lower[0], upper[4], lower[4], token[0], token[4]);
            } else {
                mma_16x8x16(dots[m][n], upper[0], lower[0], token[0]);
            }
        }
    } else {
#pragma unroll 2
        for (int word = first; word < first + WORDS; word++) {
            each_cell([&](int m, int n, int cell) {
                const int codes = tile.rows[cell_row(m, cell)].groups[group].codes[word];
                const int inputs = tile.tokens[cell_token(n, cell)].groups[group].codes[word];
                dots[m][n][cell] = __dp4a(codes, inputs, dots[m][n][cell]);
            });
        }
    }
}

// PARTS is 2 where the halves of a group differ in scale.
template <bool TENSOR_CORES, int PARTS, bool MINIMUMS>
INLINE void add_groups(Cells<float>& sums, const Tile& tile, int groups) {
#pragma unroll 1
    for (int index = 0; index < groups * PARTS; index++) {
        const int group = index / PARTS, part = index % PARTS;
        Cells<int> dots;
        dot_cells<TENSOR_CORES, 8 / PARTS>(dots, tile, group, part * 4);
        each_cell([&](int m, int n, int cell) {
            const Group& weights = tile.rows[cell_row(m, cell)].groups[group];
            const Quantized& x = tile.tokens[cell_token(n, cell)].groups[group];
            sums[m][n][cell] += weights.scales[part] * x.scale * dots[m][n][cell];
            const float total = PARTS == 2 ? x.sums[part] : x.sums[0] + x.sums[1];
            if (MINIMUMS) sums[m][n][cell] -= weights.minimums[part] * total;
        });
    }
}

INLINE void add_floats(Cells<float>& sums, const Tile& tile, int columns) {
#pragma unroll 1
    for (int i = 0; i < columns; i++) {
        each_cell([&](int m, int n, int cell) {
            sums[m][n][cell] +=
                tile.rows[cell_row(m, cell)].values[i] * tile.tokens[cell_token(n, cell)].values[i];
        });
    }
}

// Fills the tile with `count` columns of floats, or groups of columns, from `start` on.
template <class Format>
INLINE void fill_tile(Tile& tile, const MultiplyArguments& arguments, Task task, int start, int count) {
    constexpr int STEP = Format::FLOATS ? GROUP : TILE_GROUPS;
    const Matrix& matrix = arguments.matrix;
    const int column = threadIdx.x % STEP, at = start + column;
    if (column >= count) return;
    const u8* base = arguments.slab + task.offset + (u64)blockIdx.z * matrix.rows * matrix.row_bytes;
#pragma unroll 2
    for (int index = threadIdx.x / STEP; index < TILE_ROWS; index += TILE_THREADS / STEP) {
        const u8* row = matrix.row(base, blockIdx.y * TILE_ROWS + index);
        if constexpr (Format::FLOATS) {
            tile.rows[index].values[column] = weight_at<Format>(row, at);
        } else {
            tile.rows[index].groups[column] = group_at<Format>(row, at);
        }
    }
    // The tile's rows beyond the task's tokens keep what they had, and their cells are never stored.
#pragma unroll 1
    for (u32 index = threadIdx.x / STEP; index < task.count; index += TILE_THREADS / STEP) {
        const u64 token = arguments.input_rows ? arguments.input_rows[task.first_row + index] : task.first_row + index;
        const u64 row = token * gridDim.z + blockIdx.z;
        if constexpr (Format::FLOATS) {
            tile.tokens[index].values[column] = arguments.values[row * matrix.width + at];
        } else {
            tile.tokens[index].groups[column] = arguments.groups[row * (matrix.width / GROUP) + at];
        }
    }
}

template <bool TENSOR_CORES> INLINE void multiply(const MultiplyArguments& arguments) {
    __shared__ Tile tile;
    const Task task = arguments.tasks[blockIdx.x];
    const int kind = arguments.matrix.kind, rows = arguments.matrix.rows;
    // Only the unpacking is compiled once for each type.
    bool floats = false, halves = false, minimums = false;
    with_format(kind, [&](auto format) {
        floats = format.FLOATS, halves = format.HALVES, minimums = format.MINIMUMS;
    });
    const int length = arguments.matrix.width / (floats ? 1 : GROUP), step = floats ? GROUP : TILE_GROUPS;

    Cells<float> sums = {};
#pragma unroll 1
    for (int start = 0; start < length; start += step) {
        const int count = min(step, length - start);
        with_format(kind,
                    [&](auto format) { fill_tile<decltype(format)>(tile, arguments, task, start, count); });
        __syncthreads();
        if (first_token(0) < (int)task.count) {
            if (floats) add_floats(sums, tile, count);
            else if (halves && minimums) add_groups<TENSOR_CORES, 2, true>(sums, tile, count);
            else if (halves) add_groups<TENSOR_CORES, 2, false>(sums, tile, count);
            else if (minimums) add_groups<TENSOR_CORES, 1, true>(sums, tile, count);
            else add_groups<TENSOR_CORES, 1, false>(sums, tile, count);
        }
        __syncthreads();
    }
    each_cell([&](int m, int n, int cell) {
        const int row = blockIdx.y * TILE_ROWS + cell_row(m, cell), token = cell_token(n, cell);
        if (row >= rows || token >= (int)task.count) return;
        const float bias = arguments.bias ? arguments.bias[(u64)task.expert * rows + row] : 0.0f;
        arguments.output[((u64)(task.first_row + token) * gridDim.z + blockIdx.z) * arguments.stride + row] =
            sums[m][n][cell] * arguments.scale + bias;
    });
}

// Tasks are the grid's x, so that blocks which run together share their weights in the L2 cache.
KERNEL(multiply_tensor, MultiplyArguments, TILE_THREADS) { multiply<true>(arguments); }
KERNEL(multiply_plain, MultiplyArguments, TILE_THREADS) { multiply<false>(arguments); }

constexpr int COMBINE_THREADS = 256;

struct CombineArguments {
    const Choice* choices;
    const float* rows;
    float* output;
    int width, per_token;
};

// Adds up each token's weighted expert outputs. The grid is tokens by runs of columns.
KERNEL(combine, CombineArguments, COMBINE_THREADS) {
    const u64 width = arguments.width, column = blockIdx.y * COMBINE_THREADS + threadIdx.x;
    if (column >= width) return;
    float sum = 0;
    for (int i = 0; i < arguments.per_token; i++) {
        const Choice choice = arguments.choices[(u64)blockIdx.x * arguments.per_token + i];
        if (choice.index != ELSEWHERE) sum += choice.weight * arguments.rows[choice.index * width + column];
    }
    arguments.output[blockIdx.x * width + column] = sum;
}
