// Stands in for both back ends' target.cuh. That in kernels/gpu/cuda says what each of these means.
#pragma once

#define CHECKS_FIELDS

// The second macro is there so that a `name` which is itself a macro expands before it is pasted.
#define KERNEL(name, Arguments, threads) FAKE_KERNEL(name, Arguments, threads)
#define KERNEL_WITH_BLOCKS(name, Arguments, threads, blocks) FAKE_KERNEL(name, Arguments, threads)
#define FAKE_KERNEL(name, Arguments, threads)                                                                \
    static void name(const Arguments& arguments);                                                            \
    FAKE_EXPORT const fake::Kernel fake_kernel_##name = {                                                    \
        [](const void* bytes) { name(*static_cast<const Arguments*>(bytes)); }, sizeof(Arguments), threads}; \
    static void name(const Arguments& arguments)

FAKE_INLINE unsigned char* dynamic_shared() { return fake::machine->dynamic_shared; }

FAKE_INLINE float half_to_float(unsigned bits) {
    unsigned magnitude = bits & 0x7fff;
    unsigned wide = magnitude < 0x400    ? __float_as_uint(static_cast<int>(magnitude) * 0x1p-24f)
                    : magnitude < 0x7c00 ? (magnitude << 13) + ((127 - 15) << 23)
                                         : magnitude << 13 | 0x7f800000;
    return __uint_as_float(wide | (bits & 0x8000) << 16);
}

inline unsigned float_to_half(float value) {
    if (isnan(value)) return 0x7fff;
    unsigned sign = __float_as_uint(value) >> 16 & 0x8000;
    float magnitude = fabsf(value);
    if (magnitude >= 65520.0f) return sign | 0x7c00;
    if (magnitude < 0x1p-14f) return sign | __float2int_rn(magnitude * 0x1p24f);
    unsigned bits = __float_as_uint(magnitude) - ((127 - 15) << 23);
    return sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13;
}

inline unsigned pack_halves(float low, float high) { return float_to_half(low) | float_to_half(high) << 16; }

FAKE_INLINE unsigned read_from_host(const unsigned* word) {
    fake::machine->cost.mapped_bytes_read += sizeof *word;
    return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

FAKE_INLINE unsigned read_flag(const unsigned* flag) {
    return fake::machine->hides_flags ? 0 : read_from_host(flag);
}

FAKE_INLINE void write_to_host(unsigned* word, unsigned value) {
    fake::machine->cost.mapped_bytes_written += sizeof *word;
    __atomic_store_n(word, value, __ATOMIC_RELEASE);
}

FAKE_INLINE unsigned long long nanoseconds() {
    unsigned long time = fake::machine->next_nanoseconds;
    fake::machine->next_nanoseconds = fake::machine->nanoseconds;
    return time;
}

// The one thread that runs all cards must not spin, so the block is left, and started again later.
FAKE_INLINE void pause_briefly(fake::Site site = fake::Site::here()) { fake::fail(fake::Fault::pause, site); }

FAKE_INLINE void hold_loads_back() {}

FAKE_INLINE int not_hoisted(int value) { return value; }

template <class Value> FAKE_INLINE void load_unaligned(Value& value, const void* address) {
    fake::machine->cost.loaded_bytes += sizeof value;
    __builtin_memcpy(&value, address, sizeof value);
}

#ifdef FAKE_WAVE_LANES
constexpr bool LOADS_ANY_ALIGNMENT = true;
#include "amdgcn.h"
#include "waves.cuh"
#else
#define NARROW_FRAGMENTS
constexpr bool LOADS_ANY_ALIGNMENT = false;

namespace fake {

// `words` are the four registers of A and the two of B.
template <class Sum>
FAKE_INLINE void mma(MmaOperands kind, Sum (&c)[4], const unsigned (&words)[6], Site site) {
    const unsigned own = lane();
#pragma GCC unroll 6
    for (int index = 0; index < 6; ++index) machine->operands[index][own] = words[index];
    machine->mma_operands = kind;
    stop_thread(*machine, Reason::mma, site);
#pragma GCC unroll 4
    for (int index = 0; index < 4; ++index) c[index] += __builtin_bit_cast(Sum, machine->results[index][own]);
}

} // namespace fake

FAKE_INLINE void mma_16x8x32(int (&c)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0,
                             unsigned b1, fake::Site site = fake::Site::here()) {
    fake::mma(fake::MmaOperands::int8, c, {a0, a1, a2, a3, b0, b1}, site);
}

FAKE_INLINE void mma_16x8x16(int (&c)[4], int a0, int a1, int b, fake::Site site = fake::Site::here()) {
    mma_16x8x32(c, a0, a1, 0, 0, b, 0, site);
}

FAKE_INLINE void mma_f16(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1,
                         fake::Site site = fake::Site::here()) {
    fake::mma(fake::MmaOperands::f16, c, {a[0], a[1], a[2], a[3], b0, b1}, site);
}

// One compilation serves every architecture. A card without TF32 runs the code of the plain path.
constexpr bool HAS_TF32 = true;

FAKE_INLINE float round_to_tf32(float value) {
    return isnan(value) ? value : __uint_as_float((__float_as_uint(value) + 0x1000) & 0xffffe000);
}

FAKE_INLINE void mma_tf32(float (&c)[4], const float (&a)[4], const float (&b)[2],
                          fake::Site site = fake::Site::here()) {
    const auto bits = __float_as_uint;
    fake::mma(fake::MmaOperands::tf32, c,
              {bits(a[0]), bits(a[1]), bits(a[2]), bits(a[3]), bits(b[0]), bits(b[1])}, site);
}
#endif
