// The fake CUBIN or PTX, which the fake NVRTC writes and the driver loads: a header, then a shared object.
#pragma once

#include <cstdint>
#include <string_view>

namespace fake {

// BUILD_ID is a hash of these sources, so an image from another build is refused.
constexpr char IMAGE_MAGIC[32] = "fake CUBIN " BUILD_ID;

struct ImageHeader {
    char magic[sizeof IMAGE_MAGIC];
    uint64_t capability;
    // PTX loads on any later card, and a CUBIN only on later ones of the same major capability.
    uint64_t is_ptx;
    uint64_t object_bytes;
    uint64_t object_hash;
};

// FNV-1a.
inline uint64_t hash_bytes(std::string_view bytes) {
    uint64_t hash = 0xcbf29ce484222325;
    for (unsigned char byte : bytes) hash = (hash ^ byte) * 0x100000001b3;
    return hash;
}

}  // namespace fake
