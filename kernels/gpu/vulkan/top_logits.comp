#version 460
#extension GL_GOOGLE_include_directive : require
// Picks the best logits of each row, so that a token downloads candidates and not a vocabulary.
#include "select.glsl"

ARGUMENTS(TopLogitsArguments, call);
// A candidate is the bits of its logit, and its token.
REFERENCE(Candidates, ivec2, 8);

shared int written;

ivec2 candidate_at(int i) {
    const int index = BLOCK.y * call.length_ + i;
    return call.logits != 0 ? ivec2(Ints(call.logits).at[index], i) : Candidates(call.candidates).at[index];
}

// The better candidate has the larger key: it has the larger logit, or else the lower id. A NaN is the best
// of all.
uint64_t key_of(ivec2 candidate) {
    const int magnitude = candidate.x & 0x7fffffff;
    const int rank = magnitude > 0x7f800000 ? 0x7fffffff : magnitude == 0 ? 0 : flip_negative(candidate.x);
    return uint64_t(uint(rank) ^ 0x80000000u) << 32 | ~uint(candidate.y);
}

void main() {
    const int first = call.length_ * BLOCK.x / grid.x, end = call.length_ * (BLOCK.x + 1) / grid.x;
    if (THREAD == 0) written = 0;
    uint64_t least = 0, known_bits = 0;
    int wanted = call.keep;
    for (int shift = 56; wanted > 0 && shift >= 0; shift -= 8) {
        clear_digit_counts();
        for (int i = first + THREAD; i < end; i += THREADS) {
            const uint64_t key = key_of(candidate_at(i));
            if ((key & known_bits) == least) atomicAdd(digit_counts[uint(key >> shift) & 255u], 1);
        }
        choose_digit(wanted);
        least |= uint64_t(chosen_digit) << shift;
        known_bits |= 255ul << shift;
        wanted = wanted == keys_above + digit_counts[chosen_digit] ? 0 : wanted - keys_above;
    }
    for (int i = first + THREAD; i < end; i += THREADS) {
        const ivec2 candidate = candidate_at(i);
        if (key_of(candidate) < least) continue;
        Candidates(call.output_).at[(BLOCK.y * grid.x + BLOCK.x) * call.keep + atomicAdd(written, 1)] =
            candidate;
    }
}
