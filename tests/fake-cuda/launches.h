// Checks a launch, puts it in a stream, and counts it.
#pragma once

#include "state.h"

namespace fake {

inline void check_launch(const Function& function, Index grid, Index block, size_t dynamic_shared_bytes) {
    auto check = [&](bool condition, Status status, const char* reason) {
        if (!condition) throw Error{status, function.name + ": " + reason};
    };
    check(grid.x && grid.y && grid.z && block.x && block.y && block.z, ERROR_INVALID_VALUE,
          "a dimension is zero");
    check(grid.x <= INT32_MAX && grid.y <= 65535 && grid.z <= 65535, ERROR_INVALID_VALUE,
          "the grid is too large");
    check(block.x <= std::min(function.kernel.max_threads, MAX_BLOCK_THREADS), ERROR_INVALID_VALUE,
          "the block has more threads than the launch bounds allow");
    check(block.x % WARP_LANES == 0 && block.y == 1 && block.z == 1, ERROR_NOT_SUPPORTED,
          "the fake runs only blocks of whole warps along x");
    check(function.static_shared_bytes() + dynamic_shared_bytes <= MAX_SHARED_BYTES, ERROR_INVALID_VALUE,
          "a block has at most 48 KiB of shared memory");
    check(function.kernel.argument_bytes <= 4096, ERROR_INVALID_VALUE, "the arguments are over 4 KiB");
}

inline Launch make_launch(Function& function, Index grid, Index block, size_t dynamic_shared_bytes,
                          void** parameters, void** extra) {
    check_launch(function, grid, block, dynamic_shared_bytes);
    require(parameters && parameters[0] && !extra, ERROR_INVALID_VALUE,
            "the arguments must be one struct, in kernelParams");
    size_t bytes = function.kernel.argument_bytes;
    Launch launch = {function, grid, block.x, dynamic_shared_bytes, {}};
    launch.arguments.resize(bytes / sizeof(Launch::Chunk) + 1);
    std::memcpy(launch.arguments.data(), parameters[0], bytes);
    return launch;
}

inline void log_launch(const Launch& launch) {
    const std::string& path = settings().launch_log_path;
    static FILE* const log = path.empty() ? nullptr : std::fopen(path.c_str(), "w");
    if (!log) return;
    auto [x, y, z] = launch.grid_size;
    std::fprintf(log, "%zu %s %u %u %u %lu\n", launch.function.card.index, launch.function.name.c_str(), x, y,
                 z, launch.cost.loaded_bytes);
}

inline void submit_launch(Stream& stream, const Launch& original) {
    CardCounts& counts = stream.card.counts;
    bool is_run = counts.launches++ < settings().launches_to_run;
    ++counts.kernels[original.function.name];
    size_t& widest = counts.widest_grids[original.function.name];
    widest = std::max<size_t>(widest, original.grid_size.x);
    stream.has_launched = state.thread().has_launched = true;

    auto step = std::make_shared<Estimate::StepId>();
    *step = state.scheduler.submit(
        stream, Resource::kernels, [launch = original, is_run, step, &counts]() mutable {
            if (is_run) Executor::run(launch);
            log_launch(launch);
            counts.loaded_bytes += launch.cost.loaded_bytes;
            counts.mapped_bytes_written += launch.cost.mapped_bytes_written;
            state.scheduler.estimate.set_cost(*step, launch.cost.loaded_bytes, launch.cost.tensor_products);
        });
}

} // namespace fake
