// What only AMD's compiler understands: how a kernel is declared, and how it reaches memory. The first back
// end's file of this name says what each function means. The fake driver replaces this file, but not
// waves.cuh.
#pragma once
#include "waves.cuh"

#define CHECKS_FIELDS

// The arguments are read where the runtime has put them. An index that is not a constant would otherwise make
// the compiler copy them to scratch memory.
#define KERNEL(name, Arguments, threads)                                                                     \
    static __device__ __forceinline__ void name##_body(const Arguments& arguments);                          \
    extern "C" __global__ void __launch_bounds__(threads) name(const Arguments) {                            \
        name##_body(*(const Arguments*)__builtin_amdgcn_kernarg_segment_ptr());                              \
    }                                                                                                        \
    static __device__ __forceinline__ void name##_body(const Arguments& arguments)
#define KERNEL_WITH_BLOCKS(name, Arguments, threads, blocks) KERNEL(name, Arguments, threads)

__device__ __forceinline__ unsigned char* dynamic_shared() {
    extern __shared__ __align__(16) unsigned char memory[];
    return memory;
}

__device__ __forceinline__ float half_to_float(unsigned bits) {
    return __builtin_bit_cast(_Float16, (unsigned short)bits);
}
__device__ __forceinline__ unsigned float_to_half(float value) {
    return __builtin_bit_cast(unsigned short, (_Float16)value);
}

// The compiler chooses the cache by itself.
template <class Value> __device__ __forceinline__ Value load_weights(const Value* address) {
    return *address;
}
#define __ldg load_weights

// It sees what other blocks of the launch have written.
__device__ __forceinline__ float __ldcg(const float* address) {
    return __hip_atomic_load(address, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

__device__ __forceinline__ unsigned read_from_host(const unsigned* word) {
    return __hip_atomic_load(word, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}
__device__ __forceinline__ unsigned read_flag(const unsigned* flag) { return read_from_host(flag); }
__device__ __forceinline__ void write_to_host(unsigned* word, unsigned value) {
    __hip_atomic_store(word, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}

// The clock runs at 100 MHz, or on some cards at 25 MHz, where a kernel is then four times as patient.
__device__ __forceinline__ unsigned long long nanoseconds() { return 10 * wall_clock64(); }

__device__ __forceinline__ void pause_briefly() { __builtin_amdgcn_s_sleep(4); }

__device__ __forceinline__ void hold_loads_back() {
    asm volatile("" ::: "memory");
    __builtin_amdgcn_sched_barrier(0);
}

// The same value. Nothing that follows from it is computed before the enclosing loop.
__device__ __forceinline__ int not_hoisted(int value) {
    asm volatile("" : "+v"(value));
    return value;
}

// A global load may have any address on these cards, so a block's words need no shifts.
constexpr bool LOADS_ANY_ALIGNMENT = true;

template <class Value> __device__ __forceinline__ void load_unaligned(Value& value, const void* address) {
    __builtin_memcpy(&value, address, sizeof value);
}
