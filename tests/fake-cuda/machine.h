// What a compiled kernel and the driver's executor share. Kernels see it, so it has no standard headers.
//
// The threads of a block are fibers. In one round, each lane of a warp runs to its next stop and then
// switches to the next lane; the last switches to the executor, which answers the shuffle or the `mma`.
#pragma once

#include "fiber.h"

namespace fake {

constexpr unsigned WARP_LANES = 32;
constexpr unsigned MAX_BLOCK_THREADS = 1024;

struct Index {
    unsigned x, y, z;
};

// A place in the kernels' source. As a default argument, `Site::here()` is the place of the call.
struct Site {
    const char* file;
    unsigned line;

    static constexpr Site here(const char* file = __builtin_FILE(), unsigned line = __builtin_LINE()) {
        return {file, line};
    }
};

enum class Reason : unsigned { exit, block_barrier, warp_barrier, shuffle, mma };

// What an `mma` multiplies.
enum class MmaOperands { int8, f16, tf32, rdna3_int8, rdna4_int8 };

// Why a block ends early. After a `pause`, it is started again later.
enum class Fault { misaligned, out_of_bounds, partial_mask, trap, pause };

// What a launch has done.
struct Cost {
    // Through the read-only cache, which is how kernels load weights.
    unsigned long loaded_bytes;
    unsigned long tensor_products;
    // From and to mapped host memory.
    unsigned long mapped_bytes_read, mapped_bytes_written;
};

// Why and where a thread has stopped.
struct Stop {
    Reason reason;
    unsigned line;
    const char* file;
};

struct alignas(64) Thread {
    Registers registers;
    Thread* next;
    Stop stop;
    Index index;
};

// There is one, since the driver runs one kernel at a time.
struct Machine {
    Thread* current;
    Index block_index, block_size, grid_size;
    unsigned char* dynamic_shared;
    bool skip_block_barriers, hides_flags;
    // A block that pauses is started again. Its first look at the clock then gives the time of its first
    // start.
    unsigned long next_nanoseconds, nanoseconds;
    Cost cost;
    // Ends the launch, and does not return.
    void (*fail)(Fault, Site);
    // The operands and the results of the running warp's last stop, by register and lane.
    unsigned operands[8][WARP_LANES];
    unsigned results[8][WARP_LANES];
    MmaOperands mma_operands;
};

// A module exports one for each kernel, as `fake_kernel_NAME`.
struct Kernel {
    void (*run)(const void* arguments);
    unsigned argument_bytes;
    unsigned max_threads;
};

[[gnu::always_inline]] inline void stop_thread(Machine& machine, Reason reason, Site site) {
    Thread* thread = machine.current;
    thread->stop = {reason, site.line, site.file};
    machine.current = thread->next;
    switch_fiber(&thread->registers, &thread->next->registers);
}

} // namespace fake
