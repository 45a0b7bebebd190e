// The types whose codes are evenly spaced: the legacy, K and ternary ones.
#pragma once
#include "blocks.cuh"

struct Q1_0 : Blocks<41, 128, 18> {
    static INLINE void unpack(const u8* block, int group, Group& out) {
        const u32 bits = words<1, 2>(block + 2 + group * 4)[0];
#pragma unroll
        for (int i = 0; i < 8; i++) out.codes[i] = minus(2 * spread_bits(bits >> 4 * i), 1);
        out.set(load_half(block));
    }
};

struct Q2_0 : Blocks<42, 64, 18> {
    static INLINE void unpack(const u8* block, int group, Group& out) {
        const auto pairs = words<2, 2>(block + 2 + group * 8);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const u32 byte = pairs[i / 4] >> i % 4 * 8 & 255, halves = byte | byte << 12;
            out.codes[i] = minus((halves | halves << 6) & each_byte(3), 1);
        }
        out.set(load_half(block));
    }
};

// Q4_0, Q4_1, Q5_0 and Q5_1: a scale, perhaps an offset, perhaps fifth bits, and nibbles.
template <int ID, int BITS, bool OFFSET> struct Legacy : Blocks<ID, 32, 2 + 2 * OFFSET + 4 * BITS> {
    static constexpr bool MINIMUMS = OFFSET;

    static INLINE void unpack(const u8* block, int, Group& out) {
        constexpr int STEP = OFFSET ? 4 : 2;
        set_nibbles(out, load_words<4, STEP>(block + STEP + 4 * (BITS - 4)));
        if constexpr (BITS == 5) {
            const u32 tops = load_words<1, STEP>(block + STEP)[0];
#pragma unroll
            for (int i = 0; i < 8; i++) out.codes[i] |= spread_bits(tops >> 4 * i) << 4;
        }
        if (!OFFSET) lower_codes(out, 1 << (BITS - 1));
        out.set(load_half(block), OFFSET ? -load_half(block + 2) : 0.0f);
    }
};

struct Q4_0 : Legacy<2, 4, false> {};
struct Q4_1 : Legacy<3, 4, true> {};
struct Q5_0 : Legacy<6, 5, false> {};
struct Q5_1 : Legacy<7, 5, true> {};

// Of 256 codes in 64 bytes, each 32 bytes hold four groups.
template <int STEP> INLINE void set_pairs(Group& out, const u8* pairs, int group) {
    const auto bytes = load_words<8, STEP>(pairs + group / 4 * 32);
#pragma unroll
    for (int i = 0; i < 8; i++) out.codes[i] = bytes[i] >> group % 4 * 2 & each_byte(3);
}

struct Q2_K : Blocks<10, 256, 84> {
    static constexpr bool MINIMUMS = true, HALVES = true;

    static INLINE void unpack(const u8* block, int group, Group& out) {
        set_pairs<4>(out, block + 16, group);
        const u32 packed = load_u16(block + group * 2), units = words<1, 4>(block + 80)[0];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            out.scales[half] = half_to_float(units) * (packed >> 8 * half & 15);
            out.minimums[half] = half_to_float(units >> 16) * (packed >> (8 * half + 4) & 15);
        }
    }
};

struct Q3_K : Blocks<11, 256, 110> {
    static constexpr bool HALVES = true;

    static INLINE void unpack(const u8* block, int group, Group& out) {
        const auto tops = words<8, 2>(block);
        set_pairs<2>(out, block + 32, group);
#pragma unroll
        for (int i = 0; i < 8; i++)
            out.codes[i] = minus(out.codes[i] | (tops[i] >> group & each_byte(1)) << 2, 4);
        const u32 low = load_u16(block + 96 + group % 4 * 2) >> group / 4 * 4 & 0x0f0f;
        const u32 scales = low | (load_u16(block + 104 + group % 2 * 2) >> group / 2 * 2 & 0x0303) << 4;
        out.set_halves(load_half(block + 108), (int)(scales & 255) - 32, (int)(scales >> 8) - 32);
    }
};

struct TQ1_0 : Blocks<34, 256, 54> {
    static INLINE void unpack(const u8* block, int group, Group& out) {
        const auto first = words<4, 2>(block + (group < 5 ? 0 : 32));
        const auto second = words<4, 2>(block + (group < 5 ? 16 : 32));
        const u32 last = words<1, 2>(block + 48)[0];
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const bool is_last = i >= 4 && group == 7;
            const u32 bytes = i < 4 ? first[i % 4] : is_last ? last : second[i % 4];
            const int digit = is_last ? i % 4 : group < 5 ? group : 2 * (group - 5) + i / 4;
            const u32 power = __byte_perm(0x1b090301, 81, digit) & 255, EVEN = 0x00ff00ff;
            const u32 even = ((bytes & EVEN) * power & EVEN) * 3,
                      odd = ((bytes >> 8 & EVEN) * power & EVEN) * 3;
            out.codes[i] = minus((even >> 8 & EVEN) | (odd & ~EVEN), 1);
        }
        out.set(load_half(block + 52));
    }
};

struct TQ2_0 : Blocks<35, 256, 66> {
    static INLINE void unpack(const u8* block, int group, Group& out) {
        set_pairs<2>(out, block, group);
        lower_codes(out, 1);
        out.set(load_half(block + 64));
    }
};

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
        out.set_halves(load_half(block + 208), (signed char)scales, (signed char)(scales >> 8));
    }
};
