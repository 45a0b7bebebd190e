// What the shaders share: addresses, sums across threads, and activations in 8 bits.
//
// Each shader is the twin of the file of the same name in kernels/gpu/cpp, which describes its arguments and
// its grid. It has all of that module's kernels, and the constant KERNEL chooses one. Nothing depends on the
// size of a subgroup, which may be any power of two from 4 to 128.
#ifndef COMMON_GLSL
#define COMMON_GLSL
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_scalar_block_layout : require
#extension GL_EXT_shader_16bit_storage : require
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#extension GL_KHR_shader_subgroup_basic : require
#extension GL_KHR_shader_subgroup_shuffle : require

#define Address uint64_t
// The host writes this: its structs, the numbers of the kernels and the types, and the places of the
// codebooks. Its u32 is an int here, and a field whose name is a word of GLSL ends in an underscore.
#include "host.glsl"

#ifndef THREADS
#define THREADS 256
#endif
layout(local_size_x = THREADS) in;

layout(constant_id = 0) const int KERNEL = 0;
layout(constant_id = 1) const int SUBGROUP = 32;
// The shared memory that the launch asks for, in runs of four words.
layout(constant_id = 2) const int SHARED_QUADS = 1;

// A grid that is wider than the device takes is dispatched in parts.
layout(push_constant, scalar) uniform Launch {
    Address codebooks;
    ivec3 grid;
    int first_block;
};

#define ARGUMENTS(Type, name)                                                                                \
    layout(binding = 0, scalar) uniform name##_block { Type name; }
#define BLOCK ivec3(int(gl_WorkGroupID.x) + first_block, gl_WorkGroupID.yz)
// Neighbours in this order are neighbours in a subgroup.
#define THREAD int(gl_SubgroupID * SUBGROUP + gl_SubgroupInvocationID)

#define REFERENCE(Name, Item, alignment)                                                                     \
    layout(buffer_reference, scalar, buffer_reference_align = alignment) buffer Name { Item at[]; }
REFERENCE(Floats, float, 4);
REFERENCE(Float4s, vec4, 16);
REFERENCE(Ints, int, 4);
REFERENCE(Words, uint, 4);
REFERENCE(Quads, uvec4, 16);
REFERENCE(Choices, Choice, 8);
REFERENCE(Runs, RunPlace, 4);
// These reach what other threads of the same launch write.
coherent REFERENCE(LiveFloats, float, 4);
coherent REFERENCE(LiveInts, int, 4);

// So many weights or activations share a scale, and are unpacked together.
const int GROUP = 32;
const float LOWEST = -3e38;
const float SMALLEST_NORMAL = 1.1754944e-38;

int divide_up(int total, int part) { return (total + part - 1) / part; }

// The address of a row of floats.
Address row_at(Address start, int row, int width) { return start + Address(int64_t(row) * width * 4); }

shared float by_subgroup[THREADS / SUBGROUP];

// Every thread gets the result over its run of `lanes` threads, which is a power of two. The whole block
// calls it.
#define REDUCE_TEAM(join)                                                                                    \
    for (int step = 1; step < min(lanes, SUBGROUP); step *= 2)                                               \
        value = join(value, subgroupShuffleXor(value, step));                                                \
    if (lanes <= SUBGROUP) return value;                                                                     \
    barrier();                                                                                               \
    if (gl_SubgroupInvocationID == 0) by_subgroup[gl_SubgroupID] = value;                                    \
    barrier();                                                                                               \
    const int first = (THREAD & -lanes) / SUBGROUP;                                                          \
    value = by_subgroup[first];                                                                              \
    for (int i = 1; i < lanes / SUBGROUP; i++) value = join(value, by_subgroup[first + i]);                  \
    return value;

float plus(float a, float b) { return a + b; }
float team_sum(float value, int lanes) { REDUCE_TEAM(plus) }
float team_max(float value, int lanes) { REDUCE_TEAM(max) }

// A barrier that also orders what the block's threads write through live references.
void memory_barrier() {
    memoryBarrierBuffer();
    barrier();
}

shared bool is_last;

// Whether this block is the last of `blocks` to get here, and so sees what all of them wrote through live
// references. The whole block calls it. The counter starts at zero, and ends there.
bool is_last_block(Address counter, int blocks) {
    memory_barrier();
    if (THREAD == 0) {
        is_last = atomicAdd(LiveInts(counter).at[0], 1) == blocks - 1;
        if (is_last) atomicExchange(LiveInts(counter).at[0], 0);
    }
    barrier();
    memoryBarrierBuffer();
    return is_last;
}

// What the RMS norm multiplies a row by. The whole block calls it.
float block_norm_factor(Address row, Norm norm) {
    float sum = 0;
    for (int i = THREAD; i < norm.length_; i += THREADS) sum += Floats(row).at[i] * Floats(row).at[i];
    return inversesqrt(team_sum(sum, THREADS) / norm.length_ + norm.epsilon);
}

void store_result(Address to, int index, float value, FusedAdd fused_add) {
    LiveFloats(to).at[index] = value;
    if (fused_add.sums != 0) Floats(fused_add.sums).at[index] += value * fused_add.scale;
}

// A word of an array that may be absent. The load is made in any case, from the codebooks if need be:
// lavapipe also runs a short branch that no thread takes, and would follow a null address there.
int int_or(Address values, int index, int otherwise) {
    const int word = Ints(values != 0 ? values : codebooks).at[values != 0 ? index : 0];
    return values != 0 ? word : otherwise;
}

float float_or(Address values, int index, float otherwise) {
    return intBitsToFloat(int_or(values, index, floatBitsToInt(otherwise)));
}

float sigmoid(float value) { return 1.0 / (1.0 + exp(-value)); }

// The series keeps the digits that adding a small power to 1 would lose.
float softplus(float value) {
    const float power = exp(value);
    return value > 20.0   ? value
           : power < 0.02 ? power * (1.0 - power * (0.5 - power / 3.0))
                          : log(1.0 + power);
}

// Maps floats to integers of the same order, and back.
int flip_negative(int bits) { return bits < 0 ? bits ^ 0x7fffffff : bits; }

// A compiler may take floats never to be NaN, so this looks at the bits.
bool is_nan(float value) { return (floatBitsToInt(value) & 0x7fffffff) > 0x7f800000; }

// An infinite cap changes nothing.
float soft_cap(float cap, float value) {
    return cap > 3e38 ? value : cap * (2 * sigmoid(2 * value / cap) - 1);
}

float activation_of(Activation form, float gate, float up) {
    const int SOFT_CAPPED = 1, SQUARED_RELU = 2;
    if (is_nan(gate + up)) return gate + up;
    gate *= form.scales[0];
    up *= form.scales[1];
    float factor;
    if (form.kind == SOFT_CAPPED) {
        factor = soft_cap(form.gate_limit, gate);
        up = soft_cap(form.up_limit, up);
    } else {
        factor = gate = min(gate, form.gate_limit);
        up = min(max(up, -form.up_limit), form.up_limit);
    }
    factor *=
        form.kind == SQUARED_RELU ? max(gate, 0.0) : sigmoid(gate * (form.slope + form.cubic * gate * gate));
    return factor * (up + form.up_offset) * form.scales[2];
}

// What multiplies the gate and up projections of a choice's expert before the activation.
vec2 expert_factors(ExpertScaling scaling, Address choices, int choice) {
    const int expert = int_or(choices, 2 * choice, 0);
    const float weight = float_or(scaling.weighs_input != 0 ? choices : 0ul, 2 * choice + 1, 1.0);
    return vec2(weight * float_or(scaling.scales, 2 * expert, 1.0),
                float_or(scaling.scales, 2 * expert + 1, 1.0));
}

float half_to_float(uint bits) { return unpackHalf2x16(bits).x; }

// Some drivers round towards zero when they pack, so this rounds to the nearest first.
uint pack_halves(vec2 values) {
    const uvec2 bits = floatBitsToUint(values);
    return packHalf2x16(uintBitsToFloat((bits + 0xfffu + (bits >> 13 & 1u)) & 0xffffe000u));
}

vec4 signed_bytes(uint word) { return vec4(ivec4(word) << ivec4(24, 16, 8, 0) >> 24); }

// A group of activations in 8 bits. `factors` has the scale, and then the sum of the values in each half.
struct Quantized {
    uvec4 low, high;
    vec4 factors;
};
REFERENCE(Groups, Quantized, 16);

Quantized quantize(vec4 values[8]) {
    // They are compared as integers, so that a NaN wins, becomes the scale, and is not lost.
    ivec4 largest = ivec4(0);
    [[unroll]] for (int i = 0; i < 8; i++)
        largest = max(largest, floatBitsToInt(values[i]) & 0x7fffffff);
    const float scale =
        intBitsToFloat(max(max(largest.x, largest.y), max(largest.z, largest.w))) * (1.0 / 127.0);
    const float factor = scale >= SMALLEST_NORMAL ? 1.0 / scale : 0.0;
    uvec4 codes[2];
    vec2 sums = vec2(0);
    [[unroll]] for (int i = 0; i < 8; i++) {
        const vec4 rounded = roundEven(values[i] * factor);
        const uvec4 bytes = uvec4(ivec4(rounded)) & 255u;
        codes[i / 4][i % 4] = bytes.x | bytes.y << 8 | bytes.z << 16 | bytes.w << 24;
        sums[i / 4] += dot(rounded, vec4(1));
    }
    return Quantized(codes[0], codes[1], vec4(scale, sums * scale, 0));
}

// Four values from `i` on, with zeros beyond the row's end.
vec4 load_four(Address row, int i, int width) {
    if (width % 4 == 0) return i < width ? Float4s(row).at[i >> 2] : vec4(0);
    vec4 four = vec4(0);
    [[unroll]] for (int j = 0; j < 4; j++) {
        if (i + j < width) four[j] = Floats(row).at[i + j];
    }
    return four;
}

void store_four(Address row, int i, int width, vec4 four) {
    if (width % 4 == 0) {
        if (i < width) Float4s(row).at[i >> 2] = four;
        return;
    }
    [[unroll]] for (int j = 0; j < 4; j++) {
        if (i + j < width) Floats(row).at[i + j] = four[j];
    }
}

int position_of(RunPlace run, int row) { return run.position + row - run.first_row; }

// The run that has the batch's token `row`.
RunPlace run_of(BatchView batch, int row) {
    int low = 0, high = batch.count - 1;
    while (low < high) {
        const int middle = (low + high + 1) / 2;
        if (Runs(batch.runs).at[middle].first_row <= row) low = middle;
        else high = middle - 1;
    }
    return Runs(batch.runs).at[low];
}
#endif
