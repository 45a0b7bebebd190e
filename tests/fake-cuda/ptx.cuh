// Stands in for kernels/gpu/cuda/ptx.cuh, which says what each of these means.
#pragma once

// The second macro is there so that a `name` which is itself a macro expands before it is pasted.
#define KERNEL(name, Arguments, threads) FAKE_KERNEL(name, Arguments, threads)
#define FAKE_KERNEL(name, Arguments, threads)                                                             \
    static void name(const Arguments& arguments);                                                         \
    FAKE_EXPORT const fake::Kernel fake_kernel_##name = {                                                 \
        [](const void* bytes) { name(*static_cast<const Arguments*>(bytes)); },                           \
        sizeof(Arguments), threads};                                                                      \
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

FAKE_INLINE void mma_16x8x32(int (&c)[4], int a0, int a1, int a2, int a3, int b0, int b1,
                             fake::Site site = fake::Site::here()) {
    unsigned lane = fake::lane();
    const int operands[] = {a0, a1, a2, a3, b0, b1};
#pragma GCC unroll 6
    for (int index = 0; index < 6; ++index) fake::machine->operands[index][lane] = operands[index];
    fake::stop_thread(*fake::machine, fake::Reason::mma, site);
#pragma GCC unroll 4
    for (int index = 0; index < 4; ++index) c[index] += fake::machine->results[index][lane];
}

FAKE_INLINE void mma_16x8x16(int (&c)[4], int a0, int a1, int b, fake::Site site = fake::Site::here()) {
    mma_16x8x32(c, a0, a1, 0, 0, b, 0, site);
}
