// How each tensor type unpacks. This is all that a type adds: the multiplications are shared. src/quant
// describes the layouts.
#pragma once
#include "common.cuh"

// 32 weights as signed bytes. In each half, a weight is `scale * code - minimum`.
struct __align__(16) Group {
    int codes[8];
    float scales[2];
    float minimums[2];

    INLINE void set(float scale, float minimum = 0) {
        scales[0] = scales[1] = scale;
        minimums[0] = minimums[1] = minimum;
    }
};

// A type with GGUF's number ID, and blocks of WEIGHTS in BYTES. It adds
//     static void unpack(const u8* block, int group, Group& out)
// and may say that it has MINIMUMS, or that its HALVES differ in scale.
template <int ID_, int WEIGHTS_, int BYTES_> struct Blocks {
    static constexpr int ID = ID_, WEIGHTS = WEIGHTS_, BYTES = BYTES_;
    static constexpr bool FLOATS = false, MINIMUMS = false, HALVES = false;
    // What every block's address is a multiple of.
    static constexpr int ALIGNMENT = BYTES & -BYTES;

    // COUNT words from a block, at an offset that is a multiple of STEP.
    template <int COUNT, int STEP> static INLINE Words<COUNT> words(const u8* address) {
        return load_words<COUNT, (ALIGNMENT < STEP ? ALIGNMENT : STEP)>(address);
    }
};

INLINE u32 load_u16(const u8* address) { return __ldg((const u16*)address); }
INLINE float load_half(const u8* address) { return half_to_float(load_u16(address)); }
INLINE u32 each_byte(u32 byte) { return byte * 0x01010101u; }

// Each byte less `zero`, for bytes below 128. Setting the top bits first stops borrows between bytes.
INLINE int minus(u32 codes, u32 zero) { return ((codes | each_byte(128)) - each_byte(zero)) ^ each_byte(128); }

struct Q8_0 : Blocks<8, 32, 34> {
    static INLINE void unpack(const u8* block, int, Group& out) {
        const auto codes = words<8, 2>(block + 2);
#pragma unroll
        for (int i = 0; i < 8; i++) out.codes[i] = codes[i];
        out.set(load_half(block));
    }
};

// What Q4_K and Q5_K share: two halves, then eight 6-bit scales and eight minimums in twelve bytes.
template <int ID, int BYTES> struct WithPackedScales : Blocks<ID, 256, BYTES> {
    static constexpr bool MINIMUMS = true;

    static INLINE void unpack_nibbles(const u8* block, int group, Group& out) {
        const auto head = load_words<4, 16>(block);
        const auto nibbles = load_words<8, 16>(block + BYTES - 128 + group / 2 * 32);
#pragma unroll
        for (int i = 0; i < 8; i++) out.codes[i] = nibbles[i] >> group % 2 * 4 & each_byte(15);
        const int shift = group % 4 * 8;
        const u32 first = head[1] >> shift, second = head[2] >> shift, low = head[3] >> shift;
        const u32 scale = group < 4 ? first & 63 : (low & 15) | (first >> 2 & 48);
        const u32 minimum = group < 4 ? second & 63 : (low >> 4 & 15) | (second >> 2 & 48);
        out.set(half_to_float(head[0]) * scale, half_to_float(head[0] >> 16) * minimum);
    }
};

struct Q4_K : WithPackedScales<12, 144> {
    static INLINE void unpack(const u8* block, int group, Group& out) { unpack_nibbles(block, group, out); }
};

struct Q5_K : WithPackedScales<13, 176> {
    static INLINE void unpack(const u8* block, int group, Group& out) {
        const auto tops = words<8, 16>(block + 16);
        unpack_nibbles(block, group, out);
#pragma unroll
        for (int i = 0; i < 8; i++) out.codes[i] |= (tops[i] >> group & each_byte(1)) << 4;
    }
};

struct Q6_K : Blocks<14, 256, 210> {
    static constexpr bool HALVES = true;

    static INLINE void unpack(const u8* block, int group, Group& out) {
        const auto lows = words<8, 16>(block + group / 4 * 64 + group % 2 * 32);
        const auto tops = words<8, 16>(block + 128 + group / 4 * 32);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const u32 low = lows[i] >> group % 4 / 2 * 4 & each_byte(15);
            out.codes[i] = minus(low | (tops[i] >> group % 4 * 2 & each_byte(3)) << 4, 32);
        }
        const u32 scales = load_u16(block + 192 + group * 2);
        const float scale = load_half(block + 208);
        out.set(scale * (signed char)scales);
        out.scales[1] = scale * (signed char)(scales >> 8);
    }
};

// A type of plain values. It adds `static float decode(u32 bits)`, of the low bits.
template <int ID_, class Bits_> struct Floats {
    typedef Bits_ Bits;
    static constexpr int ID = ID_;
    static constexpr bool FLOATS = true, MINIMUMS = false, HALVES = false;
};

struct F32 : Floats<0, u32> {
    static INLINE float decode(u32 bits) { return __uint_as_float(bits); }
};

struct F16 : Floats<1, u16> {
    static INLINE float decode(u32 bits) { return half_to_float(bits); }
};

struct BF16 : Floats<30, u16> {
    static INLINE float decode(u32 bits) { return __uint_as_float(bits << 16); }
};

template <class Format> INLINE float weight_at(const u8* row, int index) {
    return Format::decode(__ldg((const typename Format::Bits*)row + index));
}

template <class Format> INLINE Group group_at(const u8* row, u32 index) {
    constexpr u32 GROUPS = Format::WEIGHTS / GROUP;
    Group group;
    Format::unpack(row + index / GROUPS * Format::BYTES, index % GROUPS, group);
    return group;
}

// Calls `work` with a value of the type whose number is `kind`.
template <class Work> INLINE void with_format(int kind, Work work) {
#define CASE(Format) \
    case Format::ID: return work(Format());
    switch (kind) { TYPES(CASE) }
#undef CASE
}

struct Matrix {
    // From the start of the slab, or of an expert's slot.
    u64 offset;
    int kind, width, rows, row_bytes;

    // A row beyond the last is the last, so that the ragged end of a tile needs no other code.
    INLINE const u8* row(const u8* base, int index) const {
        return base + offset + (u64)min(index, rows - 1) * row_bytes;
    }
};
