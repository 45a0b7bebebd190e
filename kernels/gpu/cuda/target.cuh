// All that only NVIDIA's compiler understands: inline PTX, and how a kernel is declared. The fake driver
// replaces this file, and only this file.
#pragma once

// Its tensor cores multiply fragments of 16 by 8, of bytes and of halves.
#define NARROW_FRAGMENTS

#if __CUDA_ARCH__ >= 700
#define UNCOPIED __grid_constant__
#else
#define UNCOPIED
#endif

// A kernel takes one struct, named `arguments`. It gets as many registers as let `blocks` run at once.
#define KERNEL_WITH_BLOCKS(name, Arguments, threads, blocks)                                                 \
    extern "C" __global__ void __launch_bounds__(threads, blocks) name(const UNCOPIED Arguments arguments)

// Asking for few blocks at once leaves a kernel the registers that it needs not to spill.
#define KERNEL(name, Arguments, threads)                                                                     \
    KERNEL_WITH_BLOCKS(name, Arguments, threads, threads > 128 ? 512 / threads : 2)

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

// Two halves in a word, each rounded to the nearest.
__device__ __forceinline__ unsigned pack_halves(float low, float high) {
#if __CUDA_ARCH__ >= 800
    unsigned bits;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
#else
    return float_to_half(low) | float_to_half(high) << 16;
#endif
}

// These three reach mapped host memory, past the card's caches.
__device__ __forceinline__ unsigned read_from_host(const unsigned* word) {
    return *(const volatile unsigned*)word;
}
__device__ __forceinline__ unsigned read_flag(const unsigned* flag) {
    return *(const volatile unsigned*)flag;
}
__device__ __forceinline__ void write_to_host(unsigned* word, unsigned value) {
    *(volatile unsigned*)word = value;
}

__device__ __forceinline__ unsigned long long nanoseconds() {
    unsigned long long time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}

// A loop that waits for a flag calls this in each round. Its block must not have written anything yet.
__device__ __forceinline__ void pause_briefly() {
#if __CUDA_ARCH__ >= 700
    asm volatile("nanosleep.u32 100;");
#endif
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
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
        "{%0,%1,%2,%3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
#else
    mma_16x8x16(c, a0, a1, b0);
    mma_16x8x16(c, a2, a3, b1);
#endif
}

// A warp adds A (16 x 16 halves) times B (16 x 8) to C, which is laid out as above. A word has two neighbours
// along the depth, the first in its low bits:
//   a[0] is A[g][2t..2t+2], a[1] is A[g+8][2t..2t+2], b0 is B[2t..2t+2][g],
//   and a[2], a[3] and b1 are the same at a depth of 2t+8.
__device__ __forceinline__ void mma_f16(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
        "{%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#elif __CUDA_ARCH__ >= 750
#pragma unroll
    for (int half = 0; half < 2; half++) {
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
            : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
    }
#else
    __trap();
#endif
}

// Whether the tensor cores take TF32, which has the range of a float and the precision of a half.
constexpr bool HAS_TF32 = __CUDA_ARCH__ >= 800;

__device__ __forceinline__ float round_to_tf32(float value) {
    unsigned bits = 0;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#endif
    return __uint_as_float(bits & 0xffffe000);
}

// A warp adds A (16 x 8 TF32) times B (8 x 8) to C:
//   a[0] is A[g][t], a[1] is A[g+8][t], b[0] is B[t][g], and a[2], a[3] and b[1] are the same at a depth of
//   t+4.
__device__ __forceinline__ void mma_tf32(float (&c)[4], const float (&a)[4], const float (&b)[2]) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
        "{%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])),
          "r"(__float_as_uint(a[3])), "r"(__float_as_uint(b[0])), "r"(__float_as_uint(b[1])));
#else
    __trap();
#endif
}

// Loads from shared memory are not moved before this. It is for a compiler that would otherwise start so many
// of an unrolled loop's at once that it spills.
__device__ __forceinline__ void hold_loads_back() {}

// The same value. Nothing that follows from it is computed before the enclosing loop, where a compiler might
// do that for every tensor type at once.
__device__ __forceinline__ int not_hoisted(int value) {
    asm volatile("" : "+r"(value));
    return value;
}

// Whether a wide load may have any address. Only then is `load_unaligned` called.
constexpr bool LOADS_ANY_ALIGNMENT = false;
template <class Value> __device__ void load_unaligned(Value& value, const void* address);
