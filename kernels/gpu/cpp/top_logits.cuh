// Picks the best logits of each row, so that a token downloads candidates and not a vocabulary.
#pragma once
#include "common.cuh"

constexpr int TOP_THREADS = 512;
constexpr int DIGIT_BITS = 8;
constexpr int DIGITS = 1 << DIGIT_BITS;

struct __align__(8) Candidate {
    float logit;
    u32 token;
};

struct TopLogitsArguments {
    // The rows are either of logits, or of the candidates that an earlier launch picked. The other is null.
    const float* logits;
    const Candidate* candidates;
    Candidate* output;
    u32 length, keep;
};

// No two candidates of a row have the same key, and the better one has the larger: it has the larger logit,
// or else the lower id. A NaN is the best of all, so that the host finds it.
INLINE u64 key_of(Candidate candidate) {
    const int bits = __float_as_int(candidate.logit);
    const int magnitude = bits & 0x7fffffff;
    const int rank = magnitude > 0x7f800000 ? 0x7fffffff : magnitude == 0 ? 0 : flip_negative(bits);
    return (u64)((u32)rank ^ 0x80000000) << 32 | ~candidate.token;
}

// The grid is parts by rows. A block writes the `keep` best of its part, in any order. It finds the least of
// their keys digit by digit, from the highest, and stops as soon as a digit separates them from the rest.
KERNEL(top_logits, TopLogitsArguments, TOP_THREADS) {
    __shared__ u32 counts[DIGITS];
    __shared__ u32 chosen_digit, still_wanted, written;
    const u64 row_start = (u64)blockIdx.y * arguments.length;
    const u32 first = (u64)arguments.length * blockIdx.x / gridDim.x;
    const u32 end = (u64)arguments.length * (blockIdx.x + 1) / gridDim.x;
    const auto each_candidate = [&](auto visit) {
#pragma unroll 8
        for (u32 i = first + threadIdx.x; i < end; i += TOP_THREADS) {
            visit(arguments.logits ? Candidate{arguments.logits[row_start + i], i}
                                   : arguments.candidates[row_start + i]);
        }
    };

    u64 least = 0, known_bits = 0;
    u32 wanted = arguments.keep;
    for (int shift = 64 - DIGIT_BITS; wanted > 0 && shift >= 0; shift -= DIGIT_BITS) {
        if (threadIdx.x < DIGITS) counts[threadIdx.x] = 0;
        __syncthreads();
        each_candidate([&](Candidate candidate) {
            const u64 key = key_of(candidate);
            if ((key & known_bits) == least) atomicAdd(&counts[key >> shift & (DIGITS - 1)], 1u);
        });
        __syncthreads();
        if (warp_index() == 0) {
            // Each lane has a run of digits, and learns how many keys have a digit above its run.
            constexpr int RUN = DIGITS / WARP;
            u32 total = 0, above = 0;
            for (int i = 0; i < RUN; i++) total += counts[lane_index() * RUN + i];
#pragma unroll
            for (int distance = 1; distance < WARP; distance *= 2) {
                const u32 other = __shfl_xor_sync(ALL_LANES, total, distance);
                if (!(lane_index() & distance)) above += other;
                total += other;
            }
            for (int digit = lane_index() * RUN + RUN - 1; digit >= lane_index() * RUN; digit--) {
                const u32 count = counts[digit];
                if (above < wanted && wanted <= above + count) {
                    chosen_digit = digit;
                    still_wanted = wanted == above + count ? 0 : wanted - above;
                    written = 0;
                }
                above += count;
            }
        }
        __syncthreads();
        least |= (u64)chosen_digit << shift;
        known_bits |= (u64)(DIGITS - 1) << shift;
        wanted = still_wanted;
    }

    Candidate* output = arguments.output + ((u64)blockIdx.y * gridDim.x + blockIdx.x) * arguments.keep;
    each_candidate([&](Candidate candidate) {
        if (key_of(candidate) >= least) output[atomicAdd(&written, 1u)] = candidate;
    });
}
