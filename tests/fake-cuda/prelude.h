// What CUDA has built in, for the host's C++ compiler. The fake NVRTC puts it before every program.
#pragma once

#include "machine.h"

#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define __noinline__ __attribute__((noinline))
#define __constant__
#define __align__(bytes) __attribute__((aligned(bytes)))
// The host's compiler does not know that other threads run during a barrier, so it gets no promises.
#define __restrict__
// Being thread-local is what marks a variable as shared memory in the module's table of symbols.
#define __shared__ thread_local __attribute__((used))

#define threadIdx (static_cast<const fake::Index&>(fake::machine->current->index))
#define blockIdx (static_cast<const fake::Index&>(fake::machine->block_index))
#define blockDim (static_cast<const fake::Index&>(fake::machine->block_size))
#define gridDim (static_cast<const fake::Index&>(fake::machine->grid_size))

#define FAKE_EXPORT extern "C" __attribute__((visibility("default")))
#define FAKE_INLINE static __forceinline__

namespace fake {

static Machine* machine;

extern "C" {
__shared__ unsigned char fake_shared_anchor;
}

// The driver calls this before each launch. From the result, it finds this thread's shared variables.
FAKE_EXPORT unsigned char* fake_attach(Machine* driver_machine) {
    machine = driver_machine;
    return &fake_shared_anchor;
}

[[noreturn, gnu::cold]] inline void fail(Fault fault, Site site) {
    machine->fail(fault, site);
    __builtin_unreachable();
}

// UBSan's checks call these two, with data that begins with a `Site`. Its own library would end the process.
extern "C" void __ubsan_handle_type_mismatch_v1_abort(void* data, void*) {
    fail(Fault::misaligned, *static_cast<Site*>(data));
}

extern "C" void __ubsan_handle_out_of_bounds_abort(void* data, void*) {
    fail(Fault::out_of_bounds, *static_cast<Site*>(data));
}

FAKE_INLINE unsigned lane() { return machine->current->index.x % WARP_LANES; }

FAKE_INLINE void require_full_mask(unsigned mask, Site site) {
    if (mask != 0xffffffffu) fail(Fault::partial_mask, site);
}

template <class T> FAKE_INLINE T shuffle(unsigned mask, T value, unsigned source, Site site) {
    require_full_mask(mask, site);
    machine->operands[0][lane()] = __builtin_bit_cast(unsigned, value);
    stop_thread(*machine, Reason::shuffle, site);
    return __builtin_bit_cast(T, machine->results[0][source % WARP_LANES]);
}

template <class T> FAKE_INLINE T load(const T* address, Site site) {
    if (reinterpret_cast<unsigned long>(address) % alignof(T) != 0) fail(Fault::misaligned, site);
    return *address;
}

FAKE_INLINE int signed_byte(unsigned word, int index) { return static_cast<signed char>(word >> 8 * index); }

FAKE_INLINE unsigned long long join_words(unsigned low, unsigned high) {
    return static_cast<unsigned long long>(high) << 32 | low;
}

template <class Operation> FAKE_INLINE unsigned for_each_byte(unsigned a, unsigned b, Operation operation) {
    unsigned result = 0;
#pragma GCC unroll 4
    for (int index = 0; index < 4; ++index) {
        result |= (operation(signed_byte(a, index), signed_byte(b, index)) & 0xffu) << 8 * index;
    }
    return result;
}

// The kernels see these names, and no others.
namespace built_in {

#define FAKE_VECTORS(name, T)                                                                                \
    struct alignas(8) name##2 { T x, y; };                                                                   \
    struct alignas(16) name##4 { T x, y, z, w; };                                                            \
    FAKE_INLINE name##2 make_##name##2(T x, T y) { return {x, y}; }                                          \
    FAKE_INLINE name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
FAKE_VECTORS(float, float)
FAKE_VECTORS(int, int)
FAKE_VECTORS(uint, unsigned)

FAKE_INLINE void __syncthreads(Site site = Site::here()) {
    if (!machine->skip_block_barriers) stop_thread(*machine, Reason::block_barrier, site);
}

FAKE_INLINE void __syncwarp(unsigned mask = 0xffffffffu, Site site = Site::here()) {
    require_full_mask(mask, site);
    stop_thread(*machine, Reason::warp_barrier, site);
}

FAKE_INLINE void __threadfence() { asm volatile("" ::: "memory"); }
FAKE_INLINE void __threadfence_system() { asm volatile("" ::: "memory"); }

[[noreturn]] FAKE_INLINE void __trap(Site site = Site::here()) { fail(Fault::trap, site); }

// A width splits the warp into groups. A lane cannot read from a later group, and gets its own value.
#define FAKE_SHUFFLES(T)                                                                                     \
    FAKE_INLINE T __shfl_sync(unsigned mask, T value, int source, int width = WARP_LANES,                    \
                              Site site = Site::here()) {                                                    \
        return shuffle(mask, value, (lane() & -width) | (source & (width - 1)), site);                       \
    }                                                                                                        \
    FAKE_INLINE T __shfl_xor_sync(unsigned mask, T value, int flip, int width = WARP_LANES,                  \
                                  Site site = Site::here()) {                                                \
        unsigned source = (lane() ^ flip) % WARP_LANES;                                                      \
        return shuffle(mask, value, source > (lane() | (width - 1)) ? lane() : source, site);                \
    }
FAKE_SHUFFLES(float)
FAKE_SHUFFLES(int)
FAKE_SHUFFLES(unsigned)

template <class T> FAKE_INLINE T __ldg(const T* address, Site site = Site::here()) {
    machine->cost.loaded_bytes += sizeof(T);
    return load(address, site);
}

template <class T> FAKE_INLINE T __ldcg(const T* address, Site site = Site::here()) {
    return load(address, site);
}

// One fiber runs at a time, so plain updates are atomic.
#define FAKE_ATOMIC_ADD(T)                                                                                   \
    FAKE_INLINE T atomicAdd(T* address, T value) {                                                           \
        T old = *address;                                                                                    \
        *address = old + value;                                                                              \
        return old;                                                                                          \
    }
FAKE_ATOMIC_ADD(float)
FAKE_ATOMIC_ADD(int)
FAKE_ATOMIC_ADD(unsigned)

FAKE_INLINE unsigned atomicInc(unsigned* address, unsigned limit) {
    unsigned old = *address;
    *address = old >= limit ? 0 : old + 1;
    return old;
}

FAKE_INLINE int __dp4a(int a, int b, int sum) {
#if defined(__SSE4_1__) && !defined(__clang__)
    // Most of the time goes here, and the compiler does not find these instructions by itself.
    typedef char Bytes __attribute__((vector_size(16)));
    typedef int Words __attribute__((vector_size(16)));
    Words pairs = __builtin_ia32_pmaddwd128(__builtin_ia32_pmovsxbw128(reinterpret_cast<Bytes>(Words{a})),
                                            __builtin_ia32_pmovsxbw128(reinterpret_cast<Bytes>(Words{b})));
    return sum + pairs[0] + pairs[1];
#else
    return sum + signed_byte(a, 0) * signed_byte(b, 0) + signed_byte(a, 1) * signed_byte(b, 1) +
           signed_byte(a, 2) * signed_byte(b, 2) + signed_byte(a, 3) * signed_byte(b, 3);
#endif
}

FAKE_INLINE unsigned __vsub4(unsigned a, unsigned b) {
    // With the top bit of each byte set, none borrows from its neighbor.
    constexpr unsigned TOP_BITS = 0x80808080u;
    return ((a | TOP_BITS) - (b & ~TOP_BITS)) ^ ((a ^ ~b) & TOP_BITS);
}

FAKE_INLINE unsigned __vsubss4(unsigned a, unsigned b) {
    return for_each_byte(a, b, [](int x, int y) { return x - y < -128 ? -128 : x - y > 127 ? 127 : x - y; });
}

FAKE_INLINE unsigned __vcmpne4(unsigned a, unsigned b) {
    return for_each_byte(a, b, [](int x, int y) { return x != y ? 0xff : 0; });
}

FAKE_INLINE unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
    unsigned result = 0;
#pragma GCC unroll 4
    for (int index = 0; index < 4; ++index) {
        result |= (join_words(low, high) >> 8 * (selectors >> 4 * index & 7) & 0xff) << 8 * index;
    }
    return result;
}

FAKE_INLINE unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
    return join_words(low, high) >> (shift & 31);
}

FAKE_INLINE int __popc(unsigned bits) { return __builtin_popcount(bits); }

FAKE_INLINE int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
FAKE_INLINE unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
FAKE_INLINE float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
FAKE_INLINE float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }

FAKE_INLINE bool isnan(float value) { return value != value; }
FAKE_INLINE float fmaxf(float a, float b) { return a > b || isnan(b) ? a : b; }
FAKE_INLINE float fminf(float a, float b) { return a < b || isnan(b) ? a : b; }
FAKE_INLINE float fabsf(float value) { return __builtin_fabsf(value); }
FAKE_INLINE float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
FAKE_INLINE float expf(float value) { return __builtin_expf(value); }
FAKE_INLINE float __expf(float value) { return __builtin_expf(value); }
FAKE_INLINE float log1pf(float value) { return __builtin_log1pf(value); }
FAKE_INLINE float sqrtf(float value) { return __builtin_sqrtf(value); }
FAKE_INLINE float rsqrtf(float value) { return 1.0f / sqrtf(value); }

// Unlike the host's conversion, it saturates, and makes zero of NaN.
FAKE_INLINE int __float2int_rn(float value) {
    if (fabsf(value) < 0x1p31f) return static_cast<int>(__builtin_rintf(value));
    return isnan(value) ? 0 : value > 0 ? __INT_MAX__ : -__INT_MAX__ - 1;
}

// CUDA's own overloads, so that a mix of types that is ambiguous there is ambiguous here.
#define FAKE_MIN_MAX(Result, A, B)                                                                           \
    FAKE_INLINE Result min(A a, B b) { return a < b ? a : b; }                                               \
    FAKE_INLINE Result max(A a, B b) { return a > b ? a : b; }
#define FAKE_MIN_MAX_SIGNS(T)                                                                                \
    FAKE_MIN_MAX(T, T, T)                                                                                    \
    FAKE_MIN_MAX(unsigned T, unsigned T, unsigned T)                                                         \
    FAKE_MIN_MAX(unsigned T, T, unsigned T)                                                                  \
    FAKE_MIN_MAX(unsigned T, unsigned T, T)
FAKE_MIN_MAX_SIGNS(int)
FAKE_MIN_MAX_SIGNS(long)
FAKE_MIN_MAX_SIGNS(long long)
FAKE_INLINE float min(float a, float b) { return fminf(a, b); }
FAKE_INLINE float max(float a, float b) { return fmaxf(a, b); }

} // namespace built_in
} // namespace fake

using namespace fake::built_in;
