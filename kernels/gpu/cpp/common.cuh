// What the kernels share: reductions, loads at any alignment, and activations in 8 bits.
//
// A maker's compiler builds each module at run time, after a line from the host which defines TYPES(X) to
// list the tensor types of the model. The kernels use no header of the toolkit. Each struct of arguments has
// a twin in src/backend/gpu/compute/kernels/, and further lines from the host assert that the two have the
// same layout. Activations are rows of f32. Weights are the file's bytes, at a multiple of 256 in the card's
// slab.
#pragma once
#include "target.cuh"

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define INLINE __device__ __forceinline__

constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xffffffff;
// So many weights or activations share a scale, and are unpacked together.
constexpr int GROUP = 32;

INLINE int lane_index() { return threadIdx.x % WARP; }
INLINE int warp_index() { return threadIdx.x / WARP; }
INLINE int divide_up(int total, int part) { return (total + part - 1) / part; }

// Every lane gets the result over its run of LANES lanes.
template <int LANES = WARP, class Value, class Join> INLINE Value reduce_lanes(Value value, Join join) {
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2) {
        value = join(value, __shfl_xor_sync(ALL_LANES, value, distance));
    }
    return value;
}

INLINE float warp_sum(float value) {
    return reduce_lanes(value, [](float a, float b) { return a + b; });
}

// The sum over each run of `lanes` lanes, which is a power of two.
INLINE float sum_lanes(float value, int lanes) {
#pragma unroll
    for (int distance = WARP / 2; distance > 0; distance /= 2) {
        if (distance < lanes) value += __shfl_xor_sync(ALL_LANES, value, distance);
    }
    return value;
}

// Whether this block is the last of `blocks` to get here, and so sees what all of them wrote if it loads with
// `__ldcg`. The whole block calls it. The counter starts at zero, and ends there.
INLINE bool is_last_block(u32* counter, u32 blocks) {
    __shared__ bool is_last;
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) is_last = atomicInc(counter, blocks - 1) == blocks - 1;
    __syncthreads();
    __threadfence();
    return is_last;
}

INLINE float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }
INLINE float4 times(float4 a, float4 b) { return make_float4(a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w); }
INLINE float4 repeated(float value) { return make_float4(value, value, value, value); }

struct Norm {
    const float* weights;
    float epsilon;
    int length;
};

// The whole block calls it. Between two calls, it must meet at a barrier.
INLINE float block_sum(float value) {
    __shared__ float sums[WARP];
    value = warp_sum(value);
    if (lane_index() == 0) sums[warp_index()] = value;
    __syncthreads();
    return warp_sum(lane_index() < (int)blockDim.x / WARP ? sums[lane_index()] : 0.0f);
}

// What the RMS norm multiplies `values` by. The whole block calls it, once.
INLINE float block_norm_factor(const float* values, const Norm& norm) {
    float sum = 0;
    for (int i = threadIdx.x; i < norm.length; i += blockDim.x) sum += values[i] * values[i];
    return rsqrtf(block_sum(sum) / norm.length + norm.epsilon);
}

// A residual addition that a kernel makes with its result, to save a launch. `sums` may be null.
struct FusedAdd {
    float* sums;
    float scale;
    int unused;
};

INLINE void store_result(float* output, u64 index, float value, const FusedAdd& fused_add) {
    output[index] = value;
    if (fused_add.sums) fused_add.sums[index] += value * fused_add.scale;
}

INLINE float sigmoid(float value) { return 1.0f / (1.0f + __expf(-value)); }

INLINE float softplus(float value) { return value > 20.0f ? value : log1pf(expf(value)); }

// Maps floats to integers of the same order, and back.
INLINE int flip_negative(int bits) { return bits < 0 ? bits ^ 0x7fffffff : bits; }

// An infinite cap changes nothing.
INLINE float soft_cap(float cap, float value) {
    return cap > 3e38f ? value : cap * (2 * sigmoid(2 * value / cap) - 1);
}

// As in kernels/cpu/src/parameters.rs. The comparisons let a NaN through.
struct Activation {
    enum Kind { SIGMOID, SOFT_CAPPED, SQUARED_RELU };
    int kind;
    float slope, cubic, gate_limit, up_limit, up_offset, scales[3];
    int unused;

    INLINE float operator()(float gate, float up) const {
        gate *= scales[0], up *= scales[1];
        float factor;
        if (kind == SOFT_CAPPED) {
            factor = soft_cap(gate_limit, gate), up = soft_cap(up_limit, up);
        } else {
            factor = gate = gate > gate_limit ? gate_limit : gate;
            up = up > up_limit ? up_limit : up < -up_limit ? -up_limit : up;
        }
        factor *= kind == SQUARED_RELU ? fmaxf(gate, 0.0f) : sigmoid(gate * (slope + cubic * gate * gate));
        return factor * (up + up_offset) * scales[2];
    }
};

// What multiplies an expert's gate and up projections before the activation, as in src/backend/experts.rs.
struct ExpertScaling {
    // Null, or two for each expert.
    const float* scales;
    int weighs_input, unused;

    INLINE void apply(u32 expert, float weight, float& gate, float& up) const {
        if (scales) gate *= scales[2 * expert], up *= scales[2 * expert + 1];
        if (weighs_input) gate *= weight;
    }
};

template <int COUNT> struct Words {
    u32 at[COUNT];
    INLINE u32 operator[](int index) const { return at[index]; }
};

// COUNT words from an address that is a multiple of ALIGNMENT. Where that is too little for a wide load, it
// loads the aligned run around them and shifts, so it may read 16 bytes on; the slab has that much slack.
template <int COUNT, int ALIGNMENT> INLINE Words<COUNT> load_words(const u8* address) {
    Words<COUNT> words;
    if constexpr (LOADS_ANY_ALIGNMENT) {
        load_unaligned(words, address);
    } else if constexpr (COUNT % 4 == 0) {
        constexpr int LOADED = ALIGNMENT >= 16 ? COUNT : COUNT + 4;
        const u32 skip = ALIGNMENT >= 16 ? 0 : (u32)(u64)address % 16;
        u32 run[LOADED];
#pragma unroll
        for (int i = 0; i < LOADED; i += 4) {
            const uint4 four = __ldg((const uint4*)(address - skip) + i / 4);
            run[i] = four.x, run[i + 1] = four.y, run[i + 2] = four.z, run[i + 3] = four.w;
        }
        if constexpr (ALIGNMENT < 16) {
#pragma unroll
            for (int i = 0; i < COUNT + 2; i++) run[i] = skip & 8 ? run[i + 2] : run[i];
#pragma unroll
            for (int i = 0; i < COUNT + 1; i++) run[i] = ALIGNMENT < 8 && skip & 4 ? run[i + 1] : run[i];
#pragma unroll
            for (int i = 0; i < COUNT; i++) {
                if (ALIGNMENT < 4) run[i] = __funnelshift_r(run[i], run[i + 1], skip % 4 * 8);
            }
        }
#pragma unroll
        for (int i = 0; i < COUNT; i++) words.at[i] = run[i];
    } else {
        const u32 skip = ALIGNMENT >= 4 ? 0 : (u32)(u64)address % 4;
        const u32* run = (const u32*)(address - skip);
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            words.at[i] = __ldg(run + i);
            if (ALIGNMENT < 4) words.at[i] = __funnelshift_r(words.at[i], __ldg(run + i + 1), skip * 8);
        }
    }
    return words;
}

// A group of activations in 8 bits. At 48 bytes, lanes that each load one meet no bank conflict.
struct __align__(16) Quantized {
    int codes[8];
    float scale;
    // The sum of the values in each half, which a weight type's minimum is multiplied by.
    float sums[2];
    float unused;
};

// Compared as integers, so that a NaN wins, becomes a scale, and is not lost.
INLINE int magnitude_bits(float value) { return __float_as_int(value) & 0x7fffffff; }

template <int LANES> INLINE float largest_magnitude(float value) {
    return __int_as_float(reduce_lanes<LANES>(magnitude_bits(value), [](int a, int b) { return max(a, b); }));
}

// Each eight lanes quantize a group, from four values each. The whole warp calls it; `group` may be null.
INLINE void quantize_four(float4 four, Quantized* group) {
    const float values[4] = {four.x, four.y, four.z, four.w};
    int largest = 0;
#pragma unroll
    for (int i = 0; i < 4; i++) largest = max(largest, magnitude_bits(values[i]));
    const float scale = largest_magnitude<8>(__int_as_float(largest)) * (1.0f / 127.0f);
    const float inverse = scale >= 1.1754944e-38f ? 1.0f / scale : 0.0f;
    int sum = 0;
    u32 codes = 0;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const int code = __float2int_rn(values[i] * inverse);
        sum += code;
        codes |= (u32)(code & 255) << 8 * i;
    }
    sum = reduce_lanes<4>(sum, [](int a, int b) { return a + b; });
    const int part = lane_index() % 8;
    if (!group) return;
    group->codes[part] = codes;
    if (part % 4 == 0) group->sums[part / 4] = sum * scale;
    if (part == 0) group->scale = scale;
}

// The block quantizes a row, whose four values from `i` on are `four_at(i)`.
template <class Source> INLINE void quantize_row(int width, Quantized* groups, Source four_at) {
    for (int first = warp_index() * WARP * 4; first < width; first += blockDim.x * 4) {
        const int i = first + lane_index() * 4;
        const bool inside = i < width;
        quantize_four(inside ? four_at(i) : make_float4(0, 0, 0, 0), inside ? groups + i / GROUP : nullptr);
    }
}

// One of a token's experts with its weight.
struct __align__(8) Choice {
    u32 expert;
    float weight;
};

// Consecutive tokens of one sequence, which have consecutive rows in the batch.
struct RunPlace {
    u32 sequence, position, first_row, tokens;
    // Whether it has drafted tokens that may be rolled back, and whether its sequence has a page table.
    u32 may_roll_back, lists_pages;

    INLINE int position_of(u32 row) const { return position + row - first_row; }
};

// The runs of the batch. They lie in the card's memory, so that a recorded launch serves any positions.
struct BatchView {
    const RunPlace* runs;
    u32 count, unused;

    // The run that has the batch's token `row`.
    INLINE RunPlace run_of(u32 row) const {
        u32 low = 0, high = count - 1;
        while (low < high) {
            const u32 middle = (low + high + 1) / 2;
            if (runs[middle].first_row <= row) low = middle;
            else high = middle - 1;
        }
        return runs[low];
    }
};
