// Matrices times up to eight tokens: the kernels of decode, which are bound by memory and by the cost of a
// launch. Each weight is read and unpacked once for all the tokens.
//
// A *team* of 4 to 256 threads takes two rows at a time. Its threads take neighbouring *units* of them (a
// group, or eight floats), so that it reads each row as one run of wide loads. The host makes teams as large
// as it takes to fill the card. The rows of all teams of a block are a *tile*.
//
// With one token, every block runs the input's prologue for itself, which is quicker than a launch. With
// more, `prepare` has done that.
#pragma once
#include "formats.cuh"
#include "prologue.cuh"
#include "route.cuh"

constexpr int FEW_TOKENS = 8;
constexpr int TEAMS_THREADS = 256, SMALLEST_TEAM = 4;
// Teams of one warp make a tile of one group, which the block can then quantize.
constexpr int ACTIVATE_THREADS = GROUP / 2 * WARP, WARP_BITS = 5;

// Rows of activations, in each form that their matrices need.
struct Input {
    const float* values;
    const Quantized* groups;
};

// The row of the input that a token multiplies with a matrix, or -1 if it does not, and the product's factor.
struct Use {
    int row;
    float factor;
};

template <class Format> INLINE int units_of(int width) {
    return divide_up(width, Format::FLOATS ? 8 : GROUP);
}

template <class Format> INLINE float group_product(const Group& group, const Quantized& x) {
    int dots[2] = {0, 0};
#pragma unroll
    for (int i = 0; i < 8; i++) dots[i / 4] = __dp4a(group.codes[i], x.codes[i], dots[i / 4]);
    float sum = Format::HALVES ? group.scales[0] * dots[0] + group.scales[1] * dots[1]
                               : group.scales[0] * (dots[0] + dots[1]);
    sum *= x.scale;
    if (Format::MINIMUMS) sum -= group.minimums[0] * x.sums[0] + group.minimums[1] * x.sums[1];
    return sum;
}

// Eight weights from `first` on, with zeros beyond the row's end.
template <class Format> INLINE void load_eight(float4 (&out)[2], const u8* row, int first, int width) {
    constexpr int BYTES = sizeof(typename Format::Bits);
    float weights[8];
    if (width % 8 == 0) {
        const auto words = load_words<2 * BYTES, 16>(row + first * BYTES);
#pragma unroll
        for (int i = 0; i < 8; i++) weights[i] = Format::decode(words[i * BYTES / 4] >> i * BYTES % 4 * 8);
    } else {
#pragma unroll
        for (int i = 0; i < 8; i++) weights[i] = first + i < width ? weight_at<Format>(row, first + i) : 0.0f;
    }
    out[0] = make_float4(weights[0], weights[1], weights[2], weights[3]);
    out[1] = make_float4(weights[4], weights[5], weights[6], weights[7]);
}

// One thread's part of its team's products, for each token and each of the two rows.
template <int TOKENS> struct Team {
    // The base-2 logarithm of a team's threads.
    int bits, tokens;
    float sums[TOKENS][2];

    INLINE int size() const { return 1 << bits; }
    INLINE int member() const { return threadIdx.x & (size() - 1); }
    INLINE int tile_rows() const { return 2 * (blockDim.x >> bits); }

    // With several tokens, registers are too few to keep the rows' addresses from one unit to the next.
    INLINE int first_row(int tile) const {
        const int thread = TOKENS == 1 ? threadIdx.x : not_hoisted(threadIdx.x);
        return tile * tile_rows() + 2 * (thread >> bits);
    }

    template <class Format, class UseOf>
    INLINE void add_unit(const Matrix& matrix, const u8* base, int tile, int unit, Input input,
                         UseOf use_of) {
        const u8* const rows[2] = {matrix.row(base, first_row(tile)), matrix.row(base, first_row(tile) + 1)};
        const int width = matrix.width;
        if constexpr (Format::FLOATS) {
            float4 weights[2][2];
            load_eight<Format>(weights[0], rows[0], 8 * unit, width);
            load_eight<Format>(weights[1], rows[1], 8 * unit, width);
#pragma unroll
            for (int token = 0; token < TOKENS; token++) {
                const Use use = use_of(token);
                if (TOKENS > 1 && use.row < 0) continue;
                const float* x = input.values + use.row * width;
                const float4 low = load_four(x, 8 * unit, width), high = load_four(x, 8 * unit + 4, width);
                sums[token][0] += use.factor * (dot(weights[0][0], low) + dot(weights[0][1], high));
                sums[token][1] += use.factor * (dot(weights[1][0], low) + dot(weights[1][1], high));
            }
        } else {
            const Group groups[2] = {group_at<Format>(rows[0], unit), group_at<Format>(rows[1], unit)};
#pragma unroll
            for (int token = 0; token < TOKENS; token++) {
                const Use use = use_of(token);
                if (TOKENS > 1 && use.row < 0) continue;
                const Quantized x = input.groups[use.row * (width / GROUP) + unit];
                sums[token][0] += use.factor * group_product<Format>(groups[0], x);
                sums[token][1] += use.factor * group_product<Format>(groups[1], x);
            }
        }
    }

    template <class UseOf>
    INLINE void add_matrix(const Matrix& matrix, const u8* base, int tile, Input input, UseOf use_of) {
        with_format(matrix.kind, [&](auto format) {
            typedef decltype(format) Format;
#pragma unroll(TOKENS == 1 ? 2 : 1)
            for (int unit = not_hoisted(member()); unit < units_of<Format>(matrix.width); unit += size()) {
                add_unit<Format>(matrix, base, tile, unit, input, use_of);
            }
        });
    }

    // Adds up the sums within each warp or team, whichever is smaller, into an entry of `totals`, and clears
    // them.
    INLINE void publish(float (*totals)[TOKENS][2]) {
        const int lane_bits = min(bits, WARP_BITS), half = 1 << (lane_bits - 1);
        const bool is_second = lane_index() & half;
#pragma unroll
        for (int token = 0; token < TOKENS; token++) {
            if (token >= tokens) continue;
            const float given = __shfl_xor_sync(ALL_LANES, is_second ? sums[token][0] : sums[token][1], half);
            const float sum = sum_lanes((is_second ? sums[token][1] : sums[token][0]) + given, half);
            if ((lane_index() & (half - 1)) == 0) totals[threadIdx.x >> lane_bits][token][is_second] = sum;
            sums[token][0] = sums[token][1] = 0;
        }
    }

    // The block calls `store(row, token, total)` once for each product of a tile of a matrix with so many
    // rows.
    template <class Store> INLINE void finish_tile(int tile, int rows, Store store) {
        __shared__ float totals[TEAMS_THREADS / SMALLEST_TEAM][TOKENS][2];
        publish(totals);
        __syncthreads();
        const int warps = 1 << max(bits - WARP_BITS, 0);
        for (int i = threadIdx.x; i < tile_rows() * tokens; i += TEAMS_THREADS) {
            const int own = i & (tile_rows() - 1), token = TOKENS == 1 ? 0 : i / tile_rows();
            float total = 0;
            for (int warp = 0; warp < warps; warp++) total += totals[own / 2 * warps + warp][token][own % 2];
            if (tile * tile_rows() + own < rows) store(tile * tile_rows() + own, token, total);
        }
        __syncthreads();
    }
};

// With one token, it runs the prologue on a row into shared memory. `groups` are those that `prepare` has
// made.
template <int TOKENS> INLINE Input input_of(const InputPrologue& prologue, const Quantized* groups, u64 row) {
    if constexpr (TOKENS > 1) return {prologue.result ? prologue.result : prologue.input, groups};
    const bool changes = prologue.norm.weights || prologue.gates;
    Quantized* own_groups = (Quantized*)dynamic_shared();
    float* floats = (float*)(own_groups + (prologue.needs_groups ? prologue.width / GROUP : 0));
    // The other blocks are still reading the input, so it is not changed in place.
    const bool keeps_result = blockIdx.x == 0 && prologue.result && prologue.result != prologue.input;
    run_prologue(prologue, row, prologue.needs_groups ? own_groups : nullptr,
                 changes && prologue.needs_floats ? floats : nullptr,
                 keeps_result ? prologue.result + row * prologue.width : nullptr);
    __syncthreads();
    return {changes ? floats : prologue.input + row * prologue.width, own_groups};
}

struct ProjectArguments {
    const u8* slab;
    InputPrologue prologue;
    const Quantized* groups;
    Product products[MAX_PRODUCTS];
    FusedAdd fused_add;
    // If it has choices, the block that finishes last routes the one token.
    RouteArguments route;
    u32* counter;
    int count, tokens, team_bits, unused;
};

// Several matrices times one input. The grid's x fills the card once, and each block strides over all the
// tiles. Its y is heads: each has a matrix, after that of the one before, and a row of each token.
template <int TOKENS> INLINE void project(const ProjectArguments& call) {
    const Input input = input_of<TOKENS>(call.prologue, call.groups, blockIdx.y);
    const auto use_of = [&](int token) {
        return Use{TOKENS == 1 ? 0 : token < call.tokens ? (int)(token * gridDim.y + blockIdx.y) : -1, 1.0f};
    };
    Team<TOKENS> team = {call.team_bits, call.tokens, {}};
    int tile = blockIdx.x;
    for (int index = 0; index < call.count; index++) {
        const Product& product = call.products[index];
        const int rows = product.matrix.rows, tiles = divide_up(rows, team.tile_rows());
        const u8* base = call.slab + (u64)blockIdx.y * rows * product.matrix.row_bytes;
        for (; tile < tiles; tile += gridDim.x) {
            team.add_matrix(product.matrix, base, tile, input, use_of);
            team.finish_tile(tile, rows, [&](int row, int token, float total) {
                const float value = total * product.scale + (product.bias ? product.bias[row] : 0.0f);
                const u64 at = (u64)(token * gridDim.y + blockIdx.y) * product.stride + row;
                store_result(product.output, at, value, call.fused_add);
            });
        }
        tile -= tiles;
    }
    if constexpr (TOKENS == 1) {
        if (call.route.choices && is_last_block(call.counter, gridDim.x) && warp_index() == 0) {
            route_token(call.route, 0);
        }
    }
}

KERNEL(project_one, ProjectArguments, TEAMS_THREADS) { project<1>(arguments); }
KERNEL(project_few, ProjectArguments, TEAMS_THREADS) { project<FEW_TOKENS>(arguments); }

struct Network {
    Matrix gate, up, down;
    Activation activation;
    // A row for each choice, or for each token of a dense network. The groups are null unless `down` is
    // quantized.
    float* hidden;
    Quantized* hidden_groups;
};

constexpr int ROUTED = 0, DENSE = 1;

// Feed-forward networks: the chosen experts that a slot table lists, and a dense network or shared
// expert.
struct NetworkArguments {
    const u8* slab;
    InputPrologue prologue;
    const Quantized* groups;
    // One that is absent has no rows.
    Network networks[2];
    // Null, or for gate, up and down: those of each expert in turn.
    const float* biases[3];
    ExpertScaling scaling;
    const Choice* choices;
    const Slot* slots;
    // Null, or for each token the value whose sigmoid weighs the dense network.
    const float* dense_gates;
    float* output;
    FusedAdd fused_add;
    int tokens, per_token, team_bits;
    // Whether the result is added to what the output has.
    int accumulates;

    INLINE float bias_at(int matrix, u32 expert, int rows, int row) const {
        return biases[matrix] ? biases[matrix][(u64)expert * rows + row] : 0.0f;
    }
};

// hidden = activation(gate * input, up * input). The grid is groups of rows by choices, with the dense
// network last. The first choice of an expert does the work of all tokens that chose it.
template <int TOKENS> INLINE void activate(const NetworkArguments& call) {
    __shared__ float totals[2][ACTIVATE_THREADS / WARP][TOKENS][2];
    // For each token, its row of `hidden`, or -1.
    __shared__ int hidden_rows[TOKENS];
    const int choice = blockIdx.y, choices = call.tokens * call.per_token;
    const bool is_dense = choice == choices;
    const Network& network = call.networks[is_dense];
    const int inner = network.gate.rows;
    const u32 expert = is_dense ? 0 : call.choices[choice].expert;
    if ((int)blockIdx.x * GROUP >= inner || (!is_dense && !call.slots[expert].is_listed())) return;

    if (threadIdx.x < TOKENS) {
        const int token = threadIdx.x;
        int row = is_dense && token < call.tokens ? token : -1;
        for (int i = token * call.per_token; !is_dense && i < min((token + 1) * call.per_token, choices);
             i++) {
            if (TOKENS == 1 ? i == choice : call.choices[i].expert == expert) row = i;
        }
        hidden_rows[token] = row;
    }
    if constexpr (TOKENS > 1) {
        __syncthreads();
        for (int token = 0; !is_dense && token < choice / call.per_token; token++) {
            if (hidden_rows[token] >= 0) return;
        }
    }
    const Input input = input_of<TOKENS>(call.prologue, call.groups, 0);
    const auto use_of = [&](int token) {
        return Use{TOKENS == 1 || hidden_rows[token] >= 0 ? token : -1, 1.0f};
    };
    Team<TOKENS> team = {WARP_BITS, call.tokens, {}};
    const bool is_gated = network.up.rows > 0;
#pragma unroll 1
    for (int part = 0; part < (is_gated ? 2 : 1); part++) {
        const u8* base = call.slab + (is_dense ? 0 : call.slots[expert].offsets[part]);
        team.add_matrix(part ? network.up : network.gate, base, blockIdx.x, input, use_of);
        team.publish(totals[part]);
    }
    __syncthreads();

    // A warp takes a token. Its first eight lanes take four rows each.
    const int token = warp_index(), first = 4 * lane_index();
    if (token >= TOKENS || hidden_rows[token] < 0) return;
    float values[4] = {};
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const int own = first + i, row = blockIdx.x * GROUP + own;
        if (own >= GROUP || row >= inner) continue;
        float gate = totals[0][own / 2][token][own % 2],
              up = is_gated ? totals[1][own / 2][token][own % 2] : 0.0f;
        if (!is_dense) {
            gate += call.bias_at(0, expert, inner, row), up += call.bias_at(1, expert, inner, row);
            call.scaling.apply(expert, call.choices[hidden_rows[token]].weight, gate, up);
        }
        values[i] = network.hidden[hidden_rows[token] * inner + row] = network.activation(gate, up);
    }
    if (!network.hidden_groups) return;
    Quantized* group = network.hidden_groups + hidden_rows[token] * (inner / GROUP) + blockIdx.x;
    quantize_four(make_float4(values[0], values[1], values[2], values[3]), first < GROUP ? group : nullptr);
}

KERNEL(activate_one, NetworkArguments, ACTIVATE_THREADS) { activate<1>(arguments); }
KERNEL(activate_few, NetworkArguments, ACTIVATE_THREADS) { activate<FEW_TOKENS>(arguments); }

// The distinct experts that the tokens chose and the slot table lists.
template <int TOKENS> struct Chosen {
    static constexpr int CHOICES = TOKENS * WARP;
    Choice choices[CHOICES];
    // For each choice: the offset of its expert's down matrix, or 0.
    u64 downs[CHOICES];
    // For each choice: each token's choice of the same expert, or -1.
    short same[CHOICES][TOKENS];
    bool is_first[CHOICES];
    // The first choice of each of those experts.
    short firsts[CHOICES];
    int count;

    // The whole block calls it.
    INLINE void find(const NetworkArguments& call) {
        const int own = threadIdx.x, total = call.tokens * call.per_token;
        if (own < total) {
            choices[own] = call.choices[own];
            downs[own] = call.slots[choices[own].expert].offsets[2];
        }
        __syncthreads();
        if (own < total) {
            is_first[own] = downs[own] != 0;
            for (int token = 0; token < TOKENS; token++) same[own][token] = -1;
            for (int other = 0; other < total; other++) {
                if (choices[other].expert != choices[own].expert) continue;
                same[own][other / call.per_token] = other;
                if (other < own) is_first[own] = false;
            }
        }
        __syncthreads();
        if (own < max(total, 1)) {
            int earlier = 0;
            for (int other = 0; other < own; other++) earlier += is_first[other];
            const bool is_listed = own < total && is_first[own];
            if (is_listed) firsts[earlier] = own;
            if (own >= total - 1) count = earlier + is_listed;
        }
        __syncthreads();
    }
};

// output = the weighted sum of down * hidden over a token's experts. A team runs on from one expert's rows
// into the next one's, so that short rows keep all its threads busy. Each block strides over the tiles.
template <int TOKENS> INLINE void project_down(const NetworkArguments& call) {
    __shared__ Chosen<TOKENS> chosen;
    __shared__ float dense_weights[TOKENS];
    const Network &routed = call.networks[ROUTED], &dense = call.networks[DENSE];
    if ((int)threadIdx.x < call.tokens) {
        dense_weights[threadIdx.x] = call.dense_gates ? sigmoid(call.dense_gates[threadIdx.x]) : 1.0f;
    }
    chosen.find(call);

    const int rows = max(routed.down.rows, dense.down.rows);
    Team<TOKENS> team = {call.team_bits, call.tokens, {}};
    for (int tile = blockIdx.x; tile * team.tile_rows() < rows; tile += gridDim.x) {
        with_format(routed.down.kind, [&](auto format) {
            typedef decltype(format) Format;
            const u32 units = units_of<Format>(routed.down.width), total = chosen.count * units;
#pragma unroll(TOKENS == 1 ? 2 : 1)
            for (u32 item = team.member(); item < total; item += team.size()) {
                const int first = chosen.firsts[item / units];
                const auto use_of = [&](int token) {
                    const int choice = TOKENS == 1 ? first : chosen.same[first][token];
                    return Use{choice, chosen.choices[max(choice, 0)].weight};
                };
                team.template add_unit<Format>(routed.down, call.slab + chosen.downs[first], tile,
                                               item % units, {routed.hidden, routed.hidden_groups}, use_of);
            }
        });
        team.add_matrix(dense.down, call.slab, tile, {dense.hidden, dense.hidden_groups}, [&](int token) {
            return token < call.tokens ? Use{token, dense_weights[token]} : Use{-1, 0.0f};
        });
        team.finish_tile(tile, rows, [&](int row, int token, float total) {
            for (int i = token * call.per_token; call.biases[2] && i < (token + 1) * call.per_token; i++) {
                const Choice choice = chosen.choices[i];
                if (chosen.downs[i]) total += choice.weight * call.bias_at(2, choice.expert, rows, row);
            }
            const u64 at = (u64)token * rows + row;
            store_result(call.output, at, call.accumulates ? call.output[at] + total : total, call.fused_add);
        });
    }
}

KERNEL(project_down_one, NetworkArguments, TEAMS_THREADS) { project_down<1>(arguments); }
KERNEL(project_down_few, NetworkArguments, TEAMS_THREADS) { project_down<FEW_TOKENS>(arguments); }
