// What AMD's compiler has built in, as far as kernels/gpu/hip/waves.cuh uses it. A wave has FAKE_WAVE_LANES
// lanes.
#pragma once

FAKE_INLINE unsigned __lane_id() { return threadIdx.x % FAKE_WAVE_LANES; }

// The executor runs each half of a wide wave by itself, as if the two had taken different branches. A lane of
// the other half is then inactive, and to read it is a fault.
FAKE_INLINE int __builtin_amdgcn_ds_bpermute(int address, int value, fake::Site site = fake::Site::here()) {
    const unsigned source = address / 4 % FAKE_WAVE_LANES;
    if (source / 32 != __lane_id() / 32) fake::fail(fake::Fault::partial_mask, site);
    return fake::shuffle(0xffffffff, value, source, site);
}

template <class T>
FAKE_INLINE T __shfl_xor(T value, int flip, int width = FAKE_WAVE_LANES,
                         fake::Site site = fake::Site::here()) {
    const int own = __lane_id(), source = (own ^ flip) >= ((own + width) & -width) ? own : own ^ flip;
    return __builtin_bit_cast(T,
                              __builtin_amdgcn_ds_bpermute(4 * source, __builtin_bit_cast(int, value), site));
}

FAKE_INLINE void __builtin_amdgcn_fence(int, const char*) {}
FAKE_INLINE void __builtin_amdgcn_wave_barrier() { __syncwarp(); }

// A selector is a byte. The first four choose among the bytes of `low`.
FAKE_INLINE unsigned __builtin_amdgcn_perm(unsigned high, unsigned low, unsigned selectors) {
    unsigned result = 0;
    for (int shift = 0; shift < 32; shift += 8) {
        const unsigned selector = selectors >> shift & 0xff;
        result |= (selector < 8 ? fake::join_words(low, high) >> 8 * selector & 0xff : 0xff) << shift;
    }
    return result;
}

FAKE_INLINE int __builtin_amdgcn_sdot4(int a, int b, int sum, bool) { return __dp4a(a, b, sum); }
FAKE_INLINE int __builtin_amdgcn_sudot4(bool, int a, bool, int b, int sum, bool) { return __dp4a(a, b, sum); }

namespace fake {

template <class Operand, class Sums>
FAKE_INLINE void wmma(MmaOperands kind, const Operand& a, const Operand& b, Sums& c) {
    const unsigned own = lane();
    for (unsigned word = 0; word < sizeof a / 4; ++word)
        machine->operands[word][own] = a[word], machine->operands[4 + word][own] = b[word];
    machine->mma_operands = kind;
    stop_thread(*machine, Reason::mma, Site::here());
    for (int index = 0; index < 8; ++index) c[index] += machine->results[index][own];
}

} // namespace fake

// The result is in `c` itself, which is where the caller puts it anyway.
#define __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(a_is_signed, a, b_is_signed, b, c, clamps)                \
    (fake::wmma(fake::MmaOperands::rdna3_int8, a, b, c), c)
#define __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12(a_is_signed, a, b_is_signed, b, c, clamps)          \
    (fake::wmma(fake::MmaOperands::rdna4_int8, a, b, c), c)
