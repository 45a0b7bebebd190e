// Matrices times one token: the kernels of decode, which are bound by memory and by the cost of a launch.
//
// A warp takes two rows at a time. Its lanes take neighbouring *units* of them (a group, or eight floats), so
// that the warp reads each row as one run of wide loads. A few tokens go side by side in the grid's y.
#pragma once
#include "formats.cuh"
#include "route.cuh"

constexpr int MAX_PRODUCTS = 4;
constexpr int PROJECT_THREADS = 256;
// Two rows a warp make one group, which the block can then quantize.
constexpr int ACTIVATE_THREADS = GROUP / 2 * WARP;
constexpr int DOWN_THREADS = 128;

// One row of activations, in each form that its matrices need.
struct Input {
    const float* values;
    const Quantized* groups;
};

template <class Format> INLINE int units_of(int width) {
    return divide_up(width, Format::FLOATS ? 8 : GROUP);
}

// Adds `factor` times the products of one unit of two rows with the input.
template <class Format>
INLINE void add_unit(float (&sums)[2], const u8* const (&rows)[2], int width, Input input, int unit,
                     float factor) {
    if constexpr (!Format::FLOATS) {
        const Quantized x = input.groups[unit];
#pragma unroll
        for (int row = 0; row < 2; row++) {
            const Group group = group_at<Format>(rows[row], unit);
            int dots[2] = {0, 0};
#pragma unroll
            for (int i = 0; i < 8; i++) dots[i / 4] = __dp4a(group.codes[i], x.codes[i], dots[i / 4]);
            float sum = Format::HALVES ? group.scales[0] * dots[0] + group.scales[1] * dots[1]
                                       : group.scales[0] * (dots[0] + dots[1]);
            sum *= x.scale;
            if (Format::MINIMUMS) sum -= group.minimums[0] * x.sums[0] + group.minimums[1] * x.sums[1];
            sums[row] += factor * sum;
        }
    } else if (width % 8 == 0) {
        constexpr int BYTES = sizeof(typename Format::Bits);
        const float4 low = ((const float4*)input.values)[2 * unit],
                     high = ((const float4*)input.values)[2 * unit + 1];
        const float x[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
        for (int row = 0; row < 2; row++) {
            const auto words = load_words<2 * BYTES, 16>(rows[row] + unit * 8 * BYTES);
            float sum = 0;
#pragma unroll
            for (int i = 0; i < 8; i++)
                sum += Format::decode(words[i * BYTES / 4] >> i * BYTES % 4 * 8) * x[i];
            sums[row] += factor * sum;
        }
    } else {
        for (int i = unit * 8; i < min(width, unit * 8 + 8); i++) {
            sums[0] += factor * weight_at<Format>(rows[0], i) * input.values[i];
            sums[1] += factor * weight_at<Format>(rows[1], i) * input.values[i];
        }
    }
}

// The warp's total for the first row in lanes below 16, and for the second in the others.
INLINE float sum_two_rows(const float (&sums)[2]) {
    const bool second = lane_index() >= WARP / 2;
    const float given = __shfl_xor_sync(ALL_LANES, second ? sums[0] : sums[1], WARP / 2);
    return reduce_lanes<WARP / 2>((second ? sums[1] : sums[0]) + given,
                                  [](float a, float b) { return a + b; });
}

// The row whose total this lane is to store after `sum_two_rows`, or one beyond any.
INLINE int row_to_store(int first_row) {
    return lane_index() % (WARP / 2) == 0 ? first_row + lane_index() / (WARP / 2) : 0x7fffffff;
}

INLINE float multiply_two_rows(const Matrix& matrix, const u8* base, int first_row, Input input) {
    const u8* const rows[2] = {matrix.row(base, first_row), matrix.row(base, first_row + 1)};
    float sums[2] = {0, 0};
    with_format(matrix.kind, [&](auto format) {
        typedef decltype(format) Format;
#pragma unroll 2
        for (int unit = lane_index(); unit < units_of<Format>(matrix.width); unit += WARP) {
            add_unit<Format>(sums, rows, matrix.width, input, unit, 1.0f);
        }
    });
    return sum_two_rows(sums);
}

// What a block does to its input before it multiplies. Every block repeats it, which is quicker than a
// launch.
struct InputPrologue {
    const float* input;
    // If it has weights, the input is normalized, and the first block also stores that in `normed`.
    Norm norm;
    float* normed;
    // Which forms the matrices need. Shared memory holds the groups, and after them normalized floats.
    int floats, groups;
};

INLINE Input prepare_input(const InputPrologue& prologue, u64 token, int width) {
    const float *values = prologue.input + token * width, *weights = prologue.norm.weights;
    Quantized* groups = (Quantized*)dynamic_shared();
    float* floats = (float*)(groups + prologue.groups);
    const float factor = weights ? block_norm_factor(values, prologue.norm) : 1.0f;
    if (weights && (prologue.floats || blockIdx.x == 0)) {
        for (int i = threadIdx.x; i < width; i += blockDim.x) {
            const float value = values[i] * factor * weights[i];
            if (prologue.floats) floats[i] = value;
            if (blockIdx.x == 0) prologue.normed[token * width + i] = value;
        }
    }
    quantize_row(prologue.groups * GROUP, groups, [&](int i) {
        const float4 x = *(const float4*)(values + i);
        const float4 w = weights ? *(const float4*)(weights + i) : make_float4(1, 1, 1, 1);
        return make_float4(x.x * factor * w.x, x.y * factor * w.y, x.z * factor * w.z, x.w * factor * w.w);
    });
    __syncthreads();
    return {weights ? floats : values, groups};
}

// output = matrix * input * scale + bias.
struct Product {
    Matrix matrix;
    const float* bias;
    float* output;
    float scale;
    // The floats from one row of the output to the next.
    u32 stride;
};

struct ProjectArguments {
    const u8* slab;
    InputPrologue prologue;
    Product products[MAX_PRODUCTS];
    FusedAdd fused_add;
    // If it has choices, the block that finishes last routes the one token. `finished` counts, from and to 0.
    RouteArguments route;
    u32* finished;
    // Rows of the input go in turn to `heads` matrices, which follow each other.
    int count, heads;
};

// Several matrices times one input. The grid fills the card once, and each warp strides over all the rows.
KERNEL(project, ProjectArguments, PROJECT_THREADS) {
    const Input input = prepare_input(arguments.prologue, blockIdx.y, arguments.products[0].matrix.width);
    const int stride = 2 * gridDim.x * (PROJECT_THREADS / WARP);
    int first_row = 2 * (blockIdx.x * (PROJECT_THREADS / WARP) + warp_index());
    for (int index = 0; index < arguments.count; index++) {
        const Product& product = arguments.products[index];
        const int rows = product.matrix.rows;
        const u8* base =
            arguments.slab + (u64)(blockIdx.y % arguments.heads) * rows * product.matrix.row_bytes;
        for (; first_row < rows; first_row += stride) {
            const float sum = multiply_two_rows(product.matrix, base, first_row, input);
            const int row = row_to_store(first_row);
            if (row >= rows) continue;
            const float value = sum * product.scale + (product.bias ? product.bias[row] : 0.0f);
            store_result(product.output, (u64)blockIdx.y * product.stride + row, value, arguments.fused_add);
        }
        first_row -= rows + rows % 2;
    }
    if (!arguments.route.choices) return;

    __shared__ bool is_last;
    const u32 others = gridDim.x - 1;
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) is_last = atomicInc(arguments.finished, others) == others;
    __syncthreads();
    __threadfence();
    if (is_last && warp_index() == 0) route_token(arguments.route, 0);
}

// A gated feed-forward network: a dense one, or each chosen expert that this card holds.
struct NetworkArguments {
    const u8* slab;
    InputPrologue prologue;
    Matrix gate, up, down;
    Activation activation;
    // Null, or for gate, up and down: those of each expert in turn.
    const float* biases[3];
    // Null for a dense network.
    const Choice* choices;
    // For each expert of the layer, its slot's offset in the slab over 256, or 0 if it is not here.
    const u32* slots;
    // A row for each choice. The groups are null unless `down` is quantized.
    float* hidden;
    Quantized* hidden_groups;
    float* output;
    FusedAdd fused_add;
    int per_token, unused;

    INLINE const u8* base_of(int choice) const {
        if (!choices) return slab;
        const u64 slot = slots[choices[choice].index];
        return slot ? slab + slot * 256 : nullptr;
    }

    INLINE float bias_at(int matrix, int choice, int rows, int row) const {
        return biases[matrix] ? biases[matrix][(u64)choices[choice].index * rows + row] : 0.0f;
    }
};

// hidden = activation(gate * input, up * input). A block takes one group of rows for one choice.
KERNEL(activate, NetworkArguments, ACTIVATE_THREADS) {
    __shared__ __align__(16) float values[GROUP];
    const int choice = blockIdx.y, inner = arguments.gate.rows;
    const u8* base = arguments.base_of(choice);
    if (!base) return;
    const Input input = prepare_input(arguments.prologue, choice / arguments.per_token, arguments.gate.width);
    const int first_row = blockIdx.x * GROUP + 2 * warp_index(), row = row_to_store(first_row);
    const float gate = multiply_two_rows(arguments.gate, base, first_row, input);
    const float up = multiply_two_rows(arguments.up, base, first_row, input);
    if (row < inner) {
        values[row % GROUP] = arguments.hidden[(u64)choice * inner + row] = arguments.activation(
            gate + arguments.bias_at(0, choice, inner, row), up + arguments.bias_at(1, choice, inner, row));
    }
    if (!arguments.hidden_groups) return;
    __syncthreads();
    Quantized* group = arguments.hidden_groups + (u64)choice * gridDim.x + blockIdx.x;
    quantize_row(GROUP, group, [&](int i) { return *(const float4*)(values + i); });
}

// output = the weighted sum of down * hidden over a token's choices that are here. The lanes run on from one
// expert's row into the next one's, so that short rows keep them all busy.
KERNEL(project_down, NetworkArguments, DOWN_THREADS) {
    __shared__ const u8* bases[WARP];
    __shared__ Choice present[WARP];
    __shared__ int present_count;
    const Matrix& matrix = arguments.down;
    if (warp_index() == 0) {
        const int choice = blockIdx.y * arguments.per_token + lane_index();
        const u8* base = lane_index() < arguments.per_token ? arguments.base_of(choice) : nullptr;
        const u32 lanes =
            reduce_lanes((u32)(base != nullptr) << lane_index(), [](u32 a, u32 b) { return a | b; });
        const int place = __popc(lanes & ((1u << lane_index()) - 1));
        if (base) {
            bases[place] = base;
            present[place] = {(u32)choice, arguments.choices ? arguments.choices[choice].weight : 1.0f};
        }
        if (lane_index() == 0) present_count = __popc(lanes);
    }
    __syncthreads();

    const int first_row = 2 * (blockIdx.x * (DOWN_THREADS / WARP) + warp_index());
    float sums[2] = {0, 0};
    with_format(matrix.kind, [&](auto format) {
        typedef decltype(format) Format;
        const u32 units = units_of<Format>(matrix.width), total = present_count * units;
#pragma unroll 2
        for (u32 item = lane_index(); item < total; item += WARP) {
            const u32 place = item / units;
            const u64 choice = present[place].index;
            const u8* const rows[2] = {matrix.row(bases[place], first_row),
                                       matrix.row(bases[place], first_row + 1)};
            const Input input = {arguments.hidden + choice * matrix.width,
                                 arguments.hidden_groups + choice * units};
            add_unit<Format>(sums, rows, matrix.width, input, item - place * units, present[place].weight);
        }
    });
    float sum = sum_two_rows(sums);
    const int row = row_to_store(first_row);
    if (row >= matrix.rows) return;
    for (int i = 0; arguments.biases[2] && i < present_count; i++) {
        sum += present[i].weight * arguments.bias_at(2, present[i].index, matrix.rows, row);
    }
    store_result(arguments.output, (u64)blockIdx.y * matrix.rows + row, sum, arguments.fused_add);
}
