// The kernels' warps, dot products and matrix units on AMD's cards.
//
// A warp is always 32 lanes. Where a wave has 64, each of its halves is one: a shuffle stays within its half,
// and the halves may take different branches, as long as they meet at the same barriers.
#pragma once

#define WAVE_INLINE __device__ __forceinline__

template <class Value> WAVE_INLINE Value shuffle_in_warp(Value value, int lane) {
    const int source = (__lane_id() & ~31) | lane;
    return __builtin_bit_cast(Value,
                              __builtin_amdgcn_ds_bpermute(4 * source, __builtin_bit_cast(int, value)));
}

// The runtime's own functions of these names, where it has them, take a mask of the whole wave.
#define __shfl_sync(mask, value, lane) shuffle_in_warp(value, lane)
#define __shfl_xor_sync(mask, value, flip) __shfl_xor(value, flip, 32)
#define __syncwarp sync_warp

// A wave's lanes run in step, so this only orders their memory.
WAVE_INLINE void sync_warp() {
    __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "wavefront");
    __builtin_amdgcn_wave_barrier();
}

// The runtime's own function goes through memory. This takes selectors below 8, a nibble each.
WAVE_INLINE unsigned permute_bytes(unsigned low, unsigned high, unsigned selectors) {
    const unsigned pairs = (selectors & 0x77) | (selectors & 0x7700) << 8;
    return __builtin_amdgcn_perm(high, low, (pairs | pairs << 4) & 0x07070707);
}
#define __byte_perm permute_bytes

WAVE_INLINE int dot_bytes(int a, int b, int sum) {
#if defined(__GFX11__) || defined(__GFX12__)
    return __builtin_amdgcn_sudot4(true, a, true, b, sum, false);
#elif defined(__gfx803__) || defined(__gfx900__) || defined(__gfx902__) || defined(__gfx90c__) ||            \
    defined(__gfx1010__) || defined(__gfx1013__)
    // These cards lack the instruction.
#pragma unroll
    for (int shift = 0; shift < 32; shift += 8) sum += (signed char)(a >> shift) * (signed char)(b >> shift);
    return sum;
#else
    return __builtin_amdgcn_sdot4(a, b, sum, false);
#endif
}
#define __dp4a dot_bytes

constexpr bool HAS_TF32 = false;

#if defined(__GFX11__) || defined(__gfx1200__) || defined(__gfx1201__)
// The matrix cores of RDNA3 and RDNA4 multiply fragments of 16 by 16. Their waves have 32 lanes.
#define SQUARE_FRAGMENTS

typedef int Ints2 __attribute__((vector_size(8)));
typedef int Ints4 __attribute__((vector_size(16)));
typedef int Ints8 __attribute__((vector_size(32)));

// The row of a lane's result with this index, from 0 to 7. Its column is lane % 16.
WAVE_INLINE int wmma_row(int index) {
    const int half = threadIdx.x % 32 / 16;
#ifdef __GFX11__
    return 2 * index + half;
#else
    return 8 * half + index;
#endif
}

// A warp adds A times B to C, where both have 16 by 16 signed bytes. A lane's `a` is row lane % 16 of A, and
// its `b` that column of B. `low` and `high` are its results.
WAVE_INLINE void wmma_16x16x16(int (&low)[4], int (&high)[4], const int* a, const int* b) {
    Ints8 c = {low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]};
#ifdef __GFX11__
    c = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(true, *(const Ints4*)a, true, *(const Ints4*)b, c, false);
#else
    // Each half of the warp brings half of the depth.
    const int half = threadIdx.x % 32 / 16;
    c = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12(true, ((const Ints2*)a)[half], true,
                                                         ((const Ints2*)b)[half], c, false);
#endif
#pragma unroll
    for (int i = 0; i < 4; i++) low[i] = c[i], high[i] = c[4 + i];
}
#endif
