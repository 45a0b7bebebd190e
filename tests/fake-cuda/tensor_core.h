// The int8 `mma`, written from the PTX ISA's tables of fragments for m16n8k32. The shape m16n8k16 has the
// same layout without the last two registers of A and the last of B, and comes here with those zero.
#pragma once

#include <cstdint>
#include <cstring>

#include "machine.h"

namespace fake {

// The results are the product alone; each lane adds its own accumulators.
inline void multiply_fragments(Machine& machine) {
    constexpr unsigned DEPTH = 32;
    int8_t rows_of_a[16][DEPTH], columns_of_b[8][DEPTH];
    for (unsigned lane = 0; lane < WARP_LANES; ++lane) {
        unsigned group = lane / 4, first = lane % 4 * 4;
        for (unsigned index = 0; index < 4; ++index) {
            int8_t* row = rows_of_a[group + index % 2 * 8];
            std::memcpy(row + first + index / 2 * 16, &machine.operands[index][lane], 4);
        }
        for (unsigned index = 0; index < 2; ++index) {
            std::memcpy(columns_of_b[group] + first + index * 16, &machine.operands[4 + index][lane], 4);
        }
    }
    for (unsigned lane = 0; lane < WARP_LANES; ++lane) {
        for (unsigned index = 0; index < 4; ++index) {
            const int8_t* row = rows_of_a[lane / 4 + index / 2 * 8];
            const int8_t* column = columns_of_b[lane % 4 * 2 + index % 2];
            int sum = 0;
            for (unsigned step = 0; step < DEPTH; ++step) sum += row[step] * column[step];
            machine.results[index][lane] = sum;
        }
    }
}

}  // namespace fake
