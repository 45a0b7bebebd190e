// One card's memory: host memory that faults unless the driver is running that card's work.
//
// With a protection key, opening the card is one instruction and holds for one thread. Without one it is an
// mprotect, so the card stays open for a run of kernels, and a copy opens only the pages that it touches.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "errors.h"
#include "settings.h"

namespace fake {

// Bytes of this are NaN as F32, F16 and BF16, and are far out of range as an index.
constexpr unsigned char POISON = 0xff;

inline const size_t PAGE_BYTES = sysconf(_SC_PAGESIZE);

constexpr size_t round_up(size_t value, size_t step) { return (value + step - 1) / step * step; }

inline bool is_poison(const unsigned char* bytes, size_t count) {
    return count == 0 || (bytes[0] == POISON && std::memcmp(bytes, bytes + 1, count - 1) == 0);
}

// Address space that faults, at `address` if there is one.
inline unsigned char* reserve(size_t bytes, void* address = nullptr) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0);
    void* mapping = mmap(address, bytes, PROT_NONE, flags, -1, 0);
    require(mapping != MAP_FAILED, ERROR_OUT_OF_MEMORY, "the host has no address space left");
    return static_cast<unsigned char*>(mapping);
}

class DeviceMemory {
  public:
    uintptr_t allocate(size_t bytes) {
        // The allocation ends as near to its guard as the alignment allows.
        size_t mapped_bytes = round_up(bytes, PAGE_BYTES);
        unsigned char* pages = reserve(mapped_bytes + 2 * GUARD_BYTES) + GUARD_BYTES;
        uintptr_t address = reinterpret_cast<uintptr_t>(pages) + mapped_bytes - round_up(bytes, ALIGNMENT);
        // Huge pages make both the poisoning and the mprotect cheap.
        madvise(pages, mapped_bytes, MADV_HUGEPAGE);
        if (key >= 0) {
            require(pkey_mprotect(pages, mapped_bytes, PROT_READ | PROT_WRITE, key) == 0, ERROR_OUT_OF_MEMORY,
                    "the host cannot back the allocation");
        }
        // If launches are left out, what they would have written stays zero, which is valid everywhere.
        size_t unpoisoned = settings().launches_to_run == SIZE_MAX ? 0 : address % PAGE_BYTES + bytes;
        with_range(reinterpret_cast<uintptr_t>(pages), mapped_bytes, [&](void* start) {
            std::memset(static_cast<char*>(start) + unpoisoned, POISON, mapped_bytes - unpoisoned);
        });
        allocations[address] = bytes;
        total_bytes += bytes;
        return address;
    }

    // The addresses stay reserved, so that a use after this faults.
    void free(uintptr_t address) {
        size_t bytes = allocations.at(address);
        reserve(round_up(bytes, PAGE_BYTES), reinterpret_cast<void*>(address - address % PAGE_BYTES));
        allocations.erase(address);
        total_bytes -= bytes;
    }

    void free_all() {
        while (!allocations.empty()) free(allocations.begin()->first);
    }

    size_t allocated_bytes() const { return total_bytes; }

    bool starts_allocation(uintptr_t address) const { return allocations.contains(address); }

    // Whether the whole range is inside one allocation.
    bool holds(uintptr_t address, size_t bytes) const {
        auto after = allocations.upper_bound(address);
        if (after == allocations.begin()) return false;
        auto [start, allocation_bytes] = *std::prev(after);
        return bytes <= allocation_bytes && address - start <= allocation_bytes - bytes;
    }

    // Whether the few bytes between each allocation and its guard are untouched. The card must be open.
    bool padding_is_intact() const {
        return std::ranges::all_of(allocations, [](const auto& allocation) {
            auto [address, bytes] = allocation;
            auto* end = reinterpret_cast<unsigned char*>(address + bytes);
            return is_poison(end, round_up(bytes, ALIGNMENT) - bytes);
        });
    }

    // Opens this card and closes any other.
    void open() {
        if (open_memory == this) return;
        close_any();
        set_access(true);
        open_memory = this;
    }

    static void close_any() {
        if (open_memory) open_memory->set_access(false);
        open_memory = nullptr;
    }

    template <class Action> void with_range(uintptr_t address, size_t bytes, Action action) {
        if (key >= 0) open();
        bool closed = open_memory != this;
        if (closed) protect(address, bytes, true);
        action(reinterpret_cast<void*>(address));
        if (closed) protect(address, bytes, false);
    }

  private:
    // The least that cuMemAlloc promises.
    static constexpr size_t ALIGNMENT = 256;
    static constexpr size_t GUARD_BYTES = 2 << 20;

    static void protect(uintptr_t address, size_t bytes, bool accessible) {
        size_t offset = address % PAGE_BYTES;
        int protection = accessible ? PROT_READ | PROT_WRITE : PROT_NONE;
        require(mprotect(reinterpret_cast<void*>(address - offset), offset + bytes, protection) == 0,
                ERROR_OUT_OF_MEMORY, "the host cannot back the allocation");
    }

    void set_access(bool accessible) {
        if (key >= 0) pkey_set(key, accessible ? 0 : PKEY_DISABLE_ACCESS);
        else
            for (auto [address, bytes] : allocations) protect(address, bytes, accessible);
    }

    static inline DeviceMemory* open_memory = nullptr;

    int key = settings().protection_keys ? pkey_alloc(0, PKEY_DISABLE_ACCESS) : -1;
    // Bytes, by address.
    std::map<uintptr_t, size_t> allocations;
    size_t total_bytes = 0;
};

} // namespace fake
