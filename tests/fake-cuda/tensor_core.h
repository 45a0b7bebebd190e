// The `mma` instructions, written from the PTX ISA's tables of fragments: m16n8k32 for int8, m16n8k16 for
// f16, and m16n8k8 for tf32. In all of them a lane's registers have the same words of A and B, and only the
// number of values in a word differs. A shape of half the depth comes here with its missing registers zero.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>

#include "machine.h"

namespace fake {

inline float decode_f16(uint16_t bits) {
    unsigned magnitude = bits & 0x7fff;
    float value = magnitude < 0x400    ? static_cast<int>(magnitude) * 0x1p-24f
                  : magnitude < 0x7c00 ? std::bit_cast<float>((magnitude << 13) + ((127 - 15) << 23))
                                       : std::bit_cast<float>(magnitude << 13 | 0x7f800000);
    return bits & 0x8000 ? -value : value;
}

// The results are the product alone; each lane adds its own accumulators. `decode` takes one value's `Bits`.
template <class Bits, class Sum, class Decode> void multiply_as(Machine& machine, Decode decode) {
    constexpr unsigned PER_WORD = 4 / sizeof(Bits), DEPTH = 8 * PER_WORD;
    Sum a[16][DEPTH], b[DEPTH][8];
    for (unsigned lane = 0; lane < WARP_LANES; ++lane) {
        for (unsigned index = 0; index < 6; ++index) {
            Bits values[PER_WORD];
            std::memcpy(values, &machine.operands[index][lane], 4);
            unsigned half = index < 4 ? index / 2 : index - 4, first = (half * 4 + lane % 4) * PER_WORD;
            for (unsigned i = 0; i < PER_WORD; ++i) {
                (index < 4 ? a[lane / 4 + index % 2 * 8][first + i] : b[first + i][lane / 4]) =
                    decode(values[i]);
            }
        }
    }
    machine.cost.tensor_products += 16 * 8 * DEPTH;
    for (unsigned row = 0; row < 16; ++row) {
        Sum sums[8] = {};
        for (unsigned step = 0; step < DEPTH; ++step) {
            for (unsigned column = 0; column < 8; ++column) sums[column] += a[row][step] * b[step][column];
        }
        for (unsigned column = 0; column < 8; ++column) {
            machine.results[row / 8 * 2 + column % 2][row % 8 * 4 + column / 2] =
                std::bit_cast<unsigned>(sums[column]);
        }
    }
}

// V_WMMA_I32_16X16X16_IU8 for waves of 32, from AMD's guides to RDNA3 and RDNA4. Operands 0 to 3 are a lane's
// part of row lane % 16 of A, and 4 to 7 that of the same column of B. On RDNA3 each half of the wave has all
// of both, and on RDNA4 half of their depth.
inline void multiply_squares(Machine& machine, bool is_rdna3) {
    for (unsigned lane = 0; lane < WARP_LANES; ++lane) {
        for (unsigned index = 0; index < 8; ++index) {
            unsigned row = is_rdna3 ? 2 * index + lane / 16 : lane / 16 * 8 + index;
            int sum = 0;
            for (unsigned word = 0; word < 4; ++word) {
                unsigned half = 16 * (is_rdna3 ? lane / 16 : word / 2), held = is_rdna3 ? word : word % 2;
                unsigned a = machine.operands[held][half + row],
                         b = machine.operands[4 + held][half + lane % 16];
                for (int shift = 0; shift < 32; shift += 8) sum += int8_t(a >> shift) * int8_t(b >> shift);
            }
            machine.results[index][lane] = sum;
        }
    }
    machine.cost.tensor_products += 16 * 16 * 16;
}

inline void multiply_fragments(Machine& machine) {
    switch (machine.mma_operands) {
    case MmaOperands::int8:
        return multiply_as<int8_t, int>(machine, [](int8_t bits) { return bits; });
    case MmaOperands::rdna3_int8:
        return multiply_squares(machine, true);
    case MmaOperands::rdna4_int8:
        return multiply_squares(machine, false);
    case MmaOperands::f16:
        return multiply_as<uint16_t, float>(machine, [](uint16_t bits) { return decode_f16(bits); });
    case MmaOperands::tf32:
        return multiply_as<unsigned, float>(
            machine, [](unsigned bits) { return std::bit_cast<float>(bits & ~0x1fffu); });
    }
}

} // namespace fake
