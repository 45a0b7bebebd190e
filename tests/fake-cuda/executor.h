// Runs a launch, one block at a time.
//
// A warp runs all the way to its next __syncthreads before another gets a turn, and a lane all the way to its
// next stop, so a missing barrier reads poison or stale data. Blocks, warps and lanes go in rising order
// under most schedules, and in falling order under newest-first.
#pragma once

#include <bit>
#include <chrono>
#include <utility>

#include "module.h"
#include "tensor_core.h"
#include "traps.h"

namespace fake {

// What a block may have without asking for more.
constexpr size_t MAX_SHARED_BYTES = 48 << 10;

struct Launch {
    // The most alignment that the arguments can need.
    struct alignas(16) Chunk {
        unsigned char bytes[16];
    };

    Function& function;
    Index grid_size;
    unsigned block_threads;
    size_t dynamic_shared_bytes;
    std::vector<Chunk> arguments;
    // A launch that has paused goes on with this block.
    uint64_t next_step = 0;
    uint64_t first_start_nanoseconds = 0;
    Cost cost = {};
};

class Executor {
  public:
    // Throws ERROR_NOT_READY if the launch has paused.
    static void run(Launch& launch) {
        if (!instance) instance = new Executor;
        instance->run_grid(launch);
    }

  private:
    static constexpr size_t STACK_BYTES = 256 << 10;

    Executor() {
        for (unsigned index = 0; index < MAX_BLOCK_THREADS; ++index) threads[index].index = {index, 0, 0};
        machine.skip_block_barriers = settings().plant == Plant::missing_barrier;
        machine.hides_flags = settings().plant == Plant::silent_host;
        machine.fail = on_fault;
    }

    void set_clock() {
        // Nobody wants to wait for a real time limit.
        uint64_t speed = machine.hides_flags ? 1000 : 1;
        machine.nanoseconds =
            speed * (std::chrono::steady_clock::now() - created) / std::chrono::nanoseconds(1) + 1;
        if (launch->first_start_nanoseconds == 0) launch->first_start_nanoseconds = machine.nanoseconds;
        machine.next_nanoseconds = launch->first_start_nanoseconds;
    }

    // Returns the end of memory that lies between two guards.
    static unsigned char* map_guarded(size_t bytes) {
        bytes = round_up(bytes, PAGE_BYTES);
        unsigned char* start = reserve(bytes + 2 * PAGE_BYTES) + PAGE_BYTES;
        require(mprotect(start, bytes, PROT_READ | PROT_WRITE) == 0, ERROR_OUT_OF_MEMORY, "the host is full");
        return start + bytes;
    }

    template <class Number> Number in_order(Number step, Number count) const {
        return falling ? count - 1 - step : step;
    }

    void run_grid(Launch& next_launch) {
        launch = &next_launch;
        Function& function = launch->function;
        Index grid = machine.grid_size = launch->grid_size;
        machine.block_size = {launch->block_threads, 1, 1};
        machine.dynamic_shared = dynamic_shared_end - round_up(launch->dynamic_shared_bytes, 16);
        shared_anchor = function.module.attach(&machine);
        while (stack_tops.size() < launch->block_threads) {
            // The tops are staggered, or else a warp's stacks would compete for a few sets of the cache.
            stack_tops.push_back(map_guarded(STACK_BYTES) - stack_tops.size() % WARP_LANES * 320);
        }
        function.card.memory.open();
        poison(function.module.shared_variables);

        set_clock();
        machine.cost = launch->cost;
        traps::Guard guard;
        uint64_t blocks = uint64_t{grid.x} * grid.y * grid.z;
        for (uint64_t& step = launch->next_step; step < blocks; ++step) {
            uint64_t block = in_order(step, blocks);
            machine.block_index = {static_cast<unsigned>(block % grid.x),
                                   static_cast<unsigned>(block / grid.x % grid.y),
                                   static_cast<unsigned>(block / grid.x / grid.y)};
            poison(function.shared_variables);
            std::memset(machine.dynamic_shared, POISON, launch->dynamic_shared_bytes);
            try {
                guard.run([] { instance->run_block(); });
            } catch (const Error& error) {
                throw Error{error.status, describe_place() + ": " + error.reason};
            }
            launch->cost = machine.cost;
            // The first block may have had nothing to do, and to look after every block would be slow.
            if (std::has_single_bit(step + 1) || step + 1 == blocks) learn_shared_variables(function);
        }

        if (function.static_shared_bytes() + launch->dynamic_shared_bytes > MAX_SHARED_BYTES) {
            throw Error{ERROR_LAUNCH_FAILED, function.name + " uses more than 48 KiB of shared memory"};
        }
        if (!function.card.memory.padding_is_intact()) {
            throw Error{ERROR_ILLEGAL_ADDRESS, function.name + " wrote past the end of an allocation"};
        }
    }

    std::string describe_place() const {
        auto [x, y, z] = machine.block_index;
        char place[96];
        std::snprintf(place, sizeof place, ", block (%u, %u, %u)", x, y, z);
        std::string text = launch->function.name + place;
        if (machine.current != &scheduler) text += ", thread " + std::to_string(machine.current->index.x);
        return text;
    }

    void poison(const std::vector<SharedVariable>& variables) const {
        for (auto [offset, bytes] : variables) std::memset(shared_anchor + offset, POISON, bytes);
    }

    void learn_shared_variables(Function& function) const {
        std::vector<SharedVariable>& known = function.shared_variables;
        for (const SharedVariable& variable : function.module.shared_variables) {
            if (std::ranges::count(known, variable.offset, &SharedVariable::offset) > 0) continue;
            if (!is_poison(shared_anchor + variable.offset, variable.bytes)) known.push_back(variable);
        }
    }

    static void thread_main() {
        instance->launch->function.kernel.run(instance->launch->arguments.data());
        stop_thread(instance->machine, Reason::exit, {"", 0});
    }

    static void on_fault(Fault fault, Site site) {
        auto abandon = [&](Status status, const char* what) {
            traps::abandon(status, "%s at %s:%u", what, site.file, site.line);
        };
        switch (fault) {
        case Fault::misaligned:
            return abandon(ERROR_MISALIGNED_ADDRESS, "a misaligned address");
        case Fault::out_of_bounds:
            return abandon(ERROR_ILLEGAL_ADDRESS, "an index outside its array");
        case Fault::partial_mask:
            return abandon(ERROR_ILLEGAL_INSTRUCTION, "a mask without every lane");
        case Fault::trap:
            return abandon(ERROR_LAUNCH_FAILED, "__trap");
        case Fault::pause:
            return abandon(ERROR_NOT_READY, "only the free schedule allows the wait for a flag");
        }
    }

    void run_block() {
        unsigned count = launch->block_threads, warps = count / WARP_LANES;
        for (unsigned index = 0; index < count; ++index) {
            prepare_fiber(threads[index].registers, stack_tops[index], thread_main);
            threads[index].stop.reason = Reason::block_barrier;
        }
        // Threads that have exited do not hold up a barrier, but all the others must be at the same one.
        for (;;) {
            const Thread* waiting = nullptr;
            for (unsigned step = 0; step < warps; ++step) {
                const Thread* stopped = run_warp(threads + in_order(step, warps) * WARP_LANES);
                if (waiting && stopped) require_same_stop(*waiting, *stopped);
                if (stopped) waiting = stopped;
            }
            if (!waiting) return;
        }
    }

    // Returns a lane that waits at __syncthreads, or null if all have exited.
    const Thread* run_warp(Thread* lanes) {
        Thread* first = link_live_lanes(lanes);
        while (first != &scheduler) {
            machine.current = first;
            switch_fiber(&scheduler.registers, &first->registers);

            const Thread *live = nullptr, *exited = nullptr;
            for (const Thread& lane : std::span(lanes, WARP_LANES)) {
                if (lane.stop.reason == Reason::exit) exited = &lane;
                else if (live) require_same_stop(*live, lane);
                else live = &lane;
            }
            if (!live || live->stop.reason == Reason::block_barrier) return live;
            if (live->stop.reason == Reason::warp_barrier) {
                if (exited) first = link_live_lanes(lanes);
            } else if (exited) {
                abandon_apart(*live, *exited);
            } else {
                answer(live->stop);
            }
        }
        return nullptr;
    }

    // Returns the first of the chain, which ends with the scheduler.
    Thread* link_live_lanes(Thread* lanes) {
        Thread* first = &scheduler;
        for (unsigned step = WARP_LANES; step-- > 0;) {
            Thread& lane = lanes[in_order(step, WARP_LANES)];
            if (lane.stop.reason != Reason::exit) lane.next = std::exchange(first, &lane);
        }
        return first;
    }

    void answer(const Stop& stop) {
        if (stop.reason == Reason::shuffle) {
            std::memcpy(machine.results[0], machine.operands[0], sizeof machine.results[0]);
            return;
        }
        if (launch->function.card.capability < 75) {
            traps::abandon(ERROR_LAUNCH_FAILED, "an mma at %s:%u, on a card without tensor cores", stop.file,
                           stop.line);
        }
        multiply_fragments(machine);
        // This is the kind of error that a wrong layout of the fragments would make.
        if (settings().plant == Plant::wrong_mma) std::swap(machine.results[1], machine.results[2]);
    }

    static void require_same_stop(const Thread& a, const Thread& b) {
        if (a.stop.reason != b.stop.reason || a.stop.line != b.stop.line) abandon_apart(a, b);
    }

    [[noreturn]] static void abandon_apart(const Thread& a, const Thread& b) {
        // In the order of `Reason`.
        constexpr const char* NAMES[] = {"the end", "__syncthreads", "__syncwarp", "a shuffle", "an mma"};
        char places[2][200];
        for (int index = 0; index < 2; ++index) {
            auto [reason, line, file] = (index == 0 ? a : b).stop;
            const char* name = NAMES[static_cast<unsigned>(reason)];
            if (reason == Reason::exit) std::snprintf(places[index], sizeof places[index], "%s", name);
            else std::snprintf(places[index], sizeof places[index], "%s (%s:%u)", name, file, line);
        }
        traps::abandon(ERROR_LAUNCH_FAILED, "thread %u is at %s, but thread %u is at %s", a.index.x,
                       places[0], b.index.x, places[1]);
    }

    static inline Executor* instance = nullptr;

    const bool falling = settings().schedule == Schedule::newest_first;
    // Dynamic shared memory ends here, so that to overrun it faults.
    unsigned char* const dynamic_shared_end = map_guarded(MAX_SHARED_BYTES);
    std::vector<unsigned char*> stack_tops;
    const std::chrono::steady_clock::time_point created = std::chrono::steady_clock::now();
    Launch* launch = nullptr;
    unsigned char* shared_anchor = nullptr;
    Machine machine = {};
    Thread scheduler = {};
    Thread threads[MAX_BLOCK_THREADS] = {};
};

} // namespace fake
