// The rings in which sequences keep their last rows, as src/backend/sequence/history.rs describes them.
#pragma once
#include "common.cuh"

// A batch's rows, together with the earlier rows of each of its sequences.
struct History {
    const float* rows;
    float* rings;
    // The rows in a ring, and the floats in a row.
    int length, width;

    INLINE float* in_ring(const RunPlace& run, int position) const {
        return rings + ((u64)run.sequence * length + position % length) * width;
    }

    INLINE const float* at(const RunPlace& run, int position) const {
        const int token = position - (int)run.position;
        return token < 0 ? in_ring(run, position) : rows + (u64)(run.first_row + token) * width;
    }
};

struct HistoryArguments {
    BatchView batch;
    History history;
    // These two are for `shift`.
    float* output;
    int distance, unused;
};
