// The types whose codes go through tables: the IQ and FP4 ones.
#pragma once
#include "blocks.cuh"
// The host writes this from kernels/quant/src/codebooks.rs. An entry of a codebook is its weights'
// magnitudes, a byte each.
#include "codebooks.cuh"

// The values in a table of 16 bytes for the low nibbles of a word, and for the high.
INLINE void look_up(uint4 table, u32 nibbles, int& low, int& high) {
    u32 found[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const u32 four = nibbles >> 16 * half, places = four & 0x7777;
        const u32 first = __byte_perm(table.x, table.y, places),
                  second = __byte_perm(table.z, table.w, places);
        found[half] = __byte_perm(first, second, 0x3210 | (four & 0x8888) >> 1);
    }
    low = __byte_perm(found[0], found[1], 0x6420);
    high = __byte_perm(found[0], found[1], 0x7531);
}

INLINE void set_values(Group& out, uint4 table, const Words<4>& nibbles) {
#pragma unroll
    for (int i = 0; i < 4; i++) look_up(table, nibbles[i], out.codes[i], out.codes[i + 4]);
}

struct IQ4_NL : Blocks<20, 32, 18> {
    static INLINE void unpack(const u8* block, int, Group& out) {
        set_values(out, IQ4_VALUES, words<4, 2>(block + 2));
        out.set(load_half(block));
    }
};

struct IQ4_XS : Blocks<23, 256, 136> {
    static INLINE void unpack(const u8* block, int group, Group& out) {
        const auto head = words<2, 8>(block);
        set_values(out, IQ4_VALUES, words<4, 8>(block + 8 + group * 16));
        const int scale = (head[1] >> 4 * group & 15) | (head[0] >> (12 + 2 * group) & 48);
        out.set(half_to_float(head[0]) * (scale - 32));
    }
};

// The values of FP4 are doubled, and so its scales are halved.
struct MXFP4 : Blocks<39, 32, 17> {
    static INLINE void unpack(const u8* block, int, Group& out) {
        const u32 exponent = __ldg(block);
        set_values(out, FP4_VALUES, words<4, 1>(block + 1));
        out.set(__uint_as_float(exponent < 2 ? 0x00200000 << exponent : (exponent - 1) << 23));
    }
};

struct NVFP4 : Blocks<40, 64, 36> {
    static constexpr bool HALVES = true;

    // As a half, an E4M3 is 256 times too small.
    static INLINE float scale(u32 code) { return code == 0x7f ? 0.0f : half_to_float((code & 0x7f) << 7); }

    static INLINE void unpack(const u8* block, int group, Group& out) {
        const auto nibbles = words<4, 4>(block + 4 + group * 16);
#pragma unroll
        for (int i = 0; i < 4; i++)
            look_up(FP4_VALUES, nibbles[i], out.codes[i + i / 2 * 2], out.codes[i + i / 2 * 2 + 2]);
        const u32 scales = load_u16(block + group * 2);
        out.set_halves(128, scale(scales & 255), scale(scales >> 8));
    }
};

// Eight sign bits from the low seven: the last makes their count even.
INLINE u32 with_parity(u32 signs) { return (signs & 127) | (__popc(signs & 127) & 1) << 7; }

// Sets a run of eight codes from magnitudes, none of which is 0, and sign bits.
INLINE void set_run(Group& out, int run, uint2 magnitudes, u32 signs) {
    const u32 first = spread_bits(signs), second = spread_bits(signs >> 4);
    out.codes[2 * run] = (magnitudes.x ^ first * 255) + first;
    out.codes[2 * run + 1] = (magnitudes.y ^ second * 255) + second;
}

INLINE float odd(u32 nibble) { return 2 * (nibble & 15) + 1; }

struct IQ2_XXS : Blocks<16, 256, 66> {
    static INLINE void unpack(const u8* block, int group, Group& out) {
        const auto both = words<2, 2>(block + 2 + group * 8);
#pragma unroll
        for (int run = 0; run < 4; run++)
            set_run(out, run, IQ2_XXS_BOOK[both[0] >> 8 * run & 255], with_parity(both[1] >> 7 * run));
        out.set(load_half(block) / 8 * odd(both[1] >> 28));
    }
};

struct IQ2_XS : Blocks<17, 256, 74> {
    static constexpr bool HALVES = true;

    static INLINE void unpack(const u8* block, int group, Group& out) {
        const auto runs = words<2, 2>(block + 2 + group * 8);
#pragma unroll
        for (int run = 0; run < 4; run++) {
            const u32 bits = runs[run / 2] >> run % 2 * 16;
            set_run(out, run, IQ2_XS_BOOK[bits & 511], with_parity(bits >> 9));
        }
        const u32 scales = __ldg(block + 66 + group);
        out.set_halves(load_half(block) / 8, odd(scales), odd(scales >> 4));
    }
};

struct IQ2_S : Blocks<22, 256, 82> {
    static constexpr bool HALVES = true;

    static INLINE void unpack(const u8* block, int group, Group& out) {
        const u32 lows = words<1, 2>(block + 2 + group * 4)[0],
                  signs = words<1, 2>(block + 34 + group * 4)[0];
        const u32 tops = __ldg(block + 66 + group), scales = __ldg(block + 74 + group);
#pragma unroll
        for (int run = 0; run < 4; run++) {
            set_run(out, run, IQ2_S_BOOK[(lows >> 8 * run & 255) | (tops >> 2 * run & 3) << 8],
                    signs >> 8 * run);
        }
        out.set_halves(load_half(block) / 8, odd(scales), odd(scales >> 4));
    }
};

// Two entries of four, from their low bytes and their ninth bits.
INLINE uint2 two_entries(const u32* book, u32 lows, u32 tops) {
    return make_uint2(book[(lows & 255) | (tops & 1) << 8], book[(lows >> 8 & 255) | (tops & 2) << 7]);
}

struct IQ3_XXS : Blocks<18, 256, 98> {
    static INLINE void unpack(const u8* block, int group, Group& out) {
        const auto entries = words<2, 2>(block + 2 + group * 8);
        const u32 word = words<1, 2>(block + 66 + group * 4)[0];
#pragma unroll
        for (int run = 0; run < 4; run++) {
            set_run(out, run, two_entries(IQ3_XXS_BOOK, entries[run / 2] >> run % 2 * 16, 0),
                    with_parity(word >> 7 * run));
        }
        out.set(load_half(block) / 4 * odd(word >> 28));
    }
};

struct IQ3_S : Blocks<21, 256, 110> {
    static INLINE void unpack(const u8* block, int group, Group& out) {
        const auto lows = words<2, 2>(block + 2 + group * 8);
        const u32 tops = __ldg(block + 66 + group), signs = words<1, 2>(block + 74 + group * 4)[0];
#pragma unroll
        for (int run = 0; run < 4; run++) {
            set_run(out, run, two_entries(IQ3_S_BOOK, lows[run / 2] >> run % 2 * 16, tops >> 2 * run),
                    signs >> 8 * run);
        }
        out.set(load_half(block) * odd(__ldg(block + 106 + group / 2) >> group % 2 * 4));
    }
};

// In eighths. The book has 0, 8 and 16 for -1, 0 and 1.
INLINE void set_iq1_run(Group& out, int run, u32 lows, u32 top, bool is_down) {
    const uint2 entry = IQ1_BOOK[(lows >> 8 * run & 255) | (top & 7) << 8];
    out.codes[2 * run] = minus(entry.x, is_down ? 9 : 7);
    out.codes[2 * run + 1] = minus(entry.y, is_down ? 9 : 7);
}

struct IQ1_S : Blocks<19, 256, 50> {
    static INLINE void unpack(const u8* block, int group, Group& out) {
        const u32 lows = words<1, 2>(block + 2 + group * 4)[0], word = load_u16(block + 34 + group * 2);
#pragma unroll
        for (int run = 0; run < 4; run++) set_iq1_run(out, run, lows, word >> 3 * run, word >> 15);
        out.set(load_half(block) / 8 * odd(word >> 12 & 7));
    }
};

struct IQ1_M : Blocks<29, 256, 56> {
    static constexpr bool HALVES = true;

    static INLINE void unpack(const u8* block, int group, Group& out) {
        const u32 lows = words<1, 4>(block + group * 4)[0], tops = load_u16(block + 32 + group * 2);
#pragma unroll
        for (int run = 0; run < 4; run++) set_iq1_run(out, run, lows, tops >> 4 * run, tops >> 4 * run & 8);
        const auto all = words<2, 8>(block + 48);
        const u32 unit =
            (all[0] >> 12 & 15) | (all[0] >> 24 & 0xf0) | (all[1] >> 4 & 0xf00) | (all[1] >> 16 & 0xf000);
        const u32 scales = (group < 4 ? all[0] : all[1]) >> (group % 4 / 2 * 16 + group % 2 * 6);
        out.set_halves(half_to_float(unit) / 8, odd(scales & 7), odd(scales >> 3 & 7));
    }
};
