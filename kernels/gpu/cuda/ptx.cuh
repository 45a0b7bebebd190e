// All that only NVIDIA's compiler understands: inline PTX, and how a kernel is declared. The fake driver
// replaces this file, and only this file.
#pragma once

#if __CUDA_ARCH__ >= 700
#define UNCOPIED __grid_constant__
#else
#define UNCOPIED
#endif

// A kernel takes one struct, named `arguments`. Asking for few blocks at once leaves it the registers that it
// needs not to spill.
#define KERNEL(name, Arguments, threads)                                                   \
    extern "C" __global__ void __launch_bounds__(threads, threads > 128 ? 512 / threads : 2) \
        name(const UNCOPIED Arguments arguments)

// The shared memory whose size the launch gives, aligned to 16 bytes.
__device__ __forceinline__ unsigned char* dynamic_shared() {
    extern __shared__ __align__(16) unsigned char memory[];
    return memory;
}

// The low 16 bits, as an IEEE half.
__device__ __forceinline__ float half_to_float(unsigned bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)bits));
    return value;
}

// Rounds to the nearest, and ties to even.
__device__ __forceinline__ unsigned float_to_half(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

// A warp adds A (16 x 16 signed bytes) times B (16 x 8) to C (16 x 8). With g = lane / 4 and t = lane % 4:
//   a0 is A[g][4t..4t+4], a1 is A[g+8][4t..4t+4], b is B[4t..4t+4][g],
//   c[0], c[1] are C[g][2t], C[g][2t+1], and c[2], c[3] are the same of row g+8.
__device__ __forceinline__ void mma_16x8x16(int (&c)[4], int a0, int a1, int b) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a0), "r"(a1), "r"(b));
#elif __CUDA_ARCH__ >= 750
    asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
        : "+r"(c[0]), "+r"(c[1])
        : "r"(a0), "r"(b));
    asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
        : "+r"(c[2]), "+r"(c[3])
        : "r"(a1), "r"(b));
#else
    // There are no int8 tensor cores, and the host takes the plain path.
    __trap();
#endif
}

// The same with A of 16 x 32 and B of 32 x 8: a2, a3 and b1 are a0, a1 and b0 of the second 16.
__device__ __forceinline__ void mma_16x8x32(int (&c)[4], int a0, int a1, int a2, int a3, int b0, int b1) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
#else
    mma_16x8x16(c, a0, a1, b0);
    mma_16x8x16(c, a2, a3, b1);
#endif
}
