// A context switch of a few instructions. It is inlined, so the compiler saves only the live registers.
#pragma once

namespace fake {

struct Registers {
    void* stack;
    void* resume;
    void* frame;
};

// Makes the next switch to `registers` call `entry`, which must not return. `top` is aligned to 16 bytes.
inline void prepare_fiber(Registers& registers, unsigned char* top, void (*entry)()) {
#if defined(__x86_64__)
    // A function expects that its caller has pushed a return address.
    top -= sizeof(void*);
#endif
    registers = {top, reinterpret_cast<void*>(entry), nullptr};
}

[[gnu::always_inline]] inline void switch_fiber(Registers* from, Registers* to) {
#if defined(__x86_64__)
    // The next lane mostly resumes at this very place, and a direct branch is the cheaper way there.
    asm volatile("lea 1f(%%rip), %%rax\n"
                 "mov %%rsp, (%0)\n"
                 "mov %%rax, 8(%0)\n"
                 "mov %%rbp, 16(%0)\n"
                 "mov (%1), %%rsp\n"
                 "mov 16(%1), %%rbp\n"
                 "cmp 8(%1), %%rax\n"
                 "je 1f\n"
                 "jmp *8(%1)\n"
                 "1:"
                 : "+D"(from), "+S"(to)
                 :
                 : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "xmm0",
                   "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11",
                   "xmm12", "xmm13", "xmm14", "xmm15",
#ifdef __AVX512F__
                   "xmm16", "xmm17", "xmm18", "xmm19", "xmm20", "xmm21", "xmm22", "xmm23", "xmm24", "xmm25",
                   "xmm26", "xmm27", "xmm28", "xmm29", "xmm30", "xmm31", "k0", "k1", "k2", "k3", "k4", "k5",
                   "k6", "k7",
#endif
#ifdef __APX_F__
                   "r16", "r17", "r18", "r19", "r20", "r21", "r22", "r23", "r24", "r25", "r26", "r27", "r28",
                   "r29", "r30", "r31",
#endif
                   "cc", "memory");
#elif defined(__aarch64__)
    register Registers* from_register asm("x0") = from;
    register Registers* to_register asm("x1") = to;
    // `hint #36` is the landing pad that branch protection wants, and does nothing without it.
    asm volatile("adr x16, 1f\n"
                 "mov x2, sp\n"
                 "stp x2, x16, [%0]\n"
                 "str x29, [%0, #16]\n"
                 "ldp x2, x16, [%1]\n"
                 "ldr x29, [%1, #16]\n"
                 "mov sp, x2\n"
                 "br x16\n"
                 "1: hint #36"
                 : "+r"(from_register), "+r"(to_register)
                 :
                 : "x2", "x3", "x4", "x5", "x6", "x7", "x8", "x9", "x10", "x11", "x12", "x13", "x14", "x15",
                   "x16", "x17", "x18", "x19", "x20", "x21", "x22", "x23", "x24", "x25", "x26", "x27", "x28",
                   "x30", "v0", "v1", "v2", "v3", "v4", "v5", "v6", "v7", "v8", "v9", "v10", "v11", "v12",
                   "v13", "v14", "v15", "v16", "v17", "v18", "v19", "v20", "v21", "v22", "v23", "v24", "v25",
                   "v26", "v27", "v28", "v29", "v30", "v31",
#ifdef __ARM_FEATURE_SVE
                   "p0", "p1", "p2", "p3", "p4", "p5", "p6", "p7", "p8", "p9", "p10", "p11", "p12", "p13",
                   "p14", "p15",
#endif
                   "cc", "memory");
#else
#error "The fake CUDA driver runs only on x86-64 and AArch64."
#endif
}

}  // namespace fake
