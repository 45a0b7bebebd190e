// What a quantized type's unpacking gives, and the steps that unpackings are made of.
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

    INLINE void set_halves(float unit, float first, float second) {
        set(unit * first);
        scales[1] = unit * second;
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
INLINE int minus(u32 codes, u32 zero) {
    return ((codes | each_byte(128)) - each_byte(zero)) ^ each_byte(128);
}

// Four bits as the lowest bits of four bytes.
INLINE u32 spread_bits(u32 bits) { return (bits & 15) * 0x00204081u & each_byte(1); }

// The low nibbles of 16 bytes, and then the high.
INLINE void set_nibbles(Group& out, const Words<4>& bytes) {
#pragma unroll
    for (int i = 0; i < 8; i++) out.codes[i] = bytes[i % 4] >> i / 4 * 4 & each_byte(15);
}

INLINE void lower_codes(Group& out, u32 zero) {
#pragma unroll
    for (int i = 0; i < 8; i++) out.codes[i] = minus(out.codes[i], zero);
}
