// The unit of work of the tiled multiplication.
#pragma once
#include "common.cuh"

constexpr int TILE_TOKENS = 64;

// Up to TILE_TOKENS consecutive rows of the output, all of one matrix.
struct __align__(16) Task {
    // The expert's entry in the slot table, or 0 for a dense matrix.
    u32 slot;
    u32 first_row, count, expert;
};
