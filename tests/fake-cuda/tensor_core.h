// The `mma` instructions, written from the PTX ISA's tables of fragments: m16n8k32 for int8, m16n8k16 for f16,
// and m16n8k8 for tf32. In all of them a lane's registers have the same words of A and B, and only the number
// of values in a word differs. A shape of half the depth comes here with its missing registers zero.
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
                (index < 4 ? a[lane / 4 + index % 2 * 8][first + i] : b[first + i][lane / 4]) = decode(values[i]);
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
            machine.results[row / 8 * 2 + column % 2][row % 8 * 4 + column / 2] = std::bit_cast<unsigned>(sums[column]);
        }
    }
}

inline void multiply_fragments(Machine& machine) {
    switch (machine.mma_operands) {
        case MmaOperands::int8: return multiply_as<int8_t, int>(machine, [](int8_t bits) { return bits; });
        case MmaOperands::f16:
            return multiply_as<uint16_t, float>(machine, [](uint16_t bits) { return decode_f16(bits); });
        case MmaOperands::tf32:
            return multiply_as<unsigned, float>(machine, [](unsigned bits) { return std::bit_cast<float>(bits & ~0x1fffu); });
    }
}

}  // namespace fake
