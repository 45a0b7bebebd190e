// A card, its primary context (the only one that it has) and the counts that are reported for it.
#pragma once

#include "device_memory.h"

namespace fake {

struct CardCounts {
    bool opened = false;
    size_t peak_bytes = 0;
    size_t allocations = 0;
    size_t allocations_after_first_launch = 0;
    // Kernels, whether or not they are in a graph.
    size_t launches = 0;
    size_t graph_launches = 0, graphs_built = 0;
    size_t loaded_bytes = 0, mapped_bytes_written = 0;
    // By kernel: its launches, and the most blocks along x that one of them had.
    std::map<std::string, size_t> kernels, widest_grids;
    size_t occupancy_queries = 0;
    size_t bytes_uploaded = 0;
    size_t bytes_downloaded = 0;
};

struct Card {
    // Its place in the list of sizes, whatever CUDA_VISIBLE_DEVICES says.
    const size_t index;
    const size_t total_bytes = settings().card_bytes[index];
    const long capability = settings().capabilities[index];

    DeviceMemory memory = {};
    CardCounts counts = {};
    size_t retains = 0;
    size_t modules = 0;
    // Once set, it fails every call, until the context is destroyed.
    Status sticky = SUCCESS;

    bool is_amd() const { return capability >= FIRST_AMD_CAPABILITY; }

    // What a context takes, and all its modules together too.
    size_t overhead_bytes() const { return std::min<size_t>(total_bytes / 64, 1 << 20); }

    size_t free_bytes() const {
        size_t overheads = (modules > 0 ? 1 : 0) + (retains > 0 ? 1 : 0);
        size_t used = settings().taken_bytes[index] + overheads * overhead_bytes() + memory.allocated_bytes();
        return total_bytes - std::min(used, total_bytes);
    }

    void require_room(size_t bytes) const { require(bytes <= free_bytes(), ERROR_OUT_OF_MEMORY); }

    void require_healthy() const { require(sticky == SUCCESS, sticky); }

    void require_holds(uintptr_t address, size_t bytes) const {
        require(memory.holds(address, bytes), ERROR_INVALID_VALUE,
                "the device range is not inside one allocation of this card");
    }
};

} // namespace fake
