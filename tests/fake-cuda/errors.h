// The driver's error codes, with NVIDIA's numbers, and the exception that carries one to the entry point.
#pragma once

#include <string>

namespace fake {

#define FAKE_STATUSES(X)                                                       \
    X(SUCCESS, 0, "no error")                                                  \
    X(ERROR_INVALID_VALUE, 1, "invalid argument")                              \
    X(ERROR_OUT_OF_MEMORY, 2, "out of memory")                                 \
    X(ERROR_NOT_INITIALIZED, 3, "the driver is not initialized")               \
    X(ERROR_DEVICE_UNAVAILABLE, 46, "the device is busy or unavailable")       \
    X(ERROR_NO_DEVICE, 100, "there is no CUDA device")                         \
    X(ERROR_INVALID_DEVICE, 101, "invalid device ordinal")                     \
    X(ERROR_INVALID_IMAGE, 200, "the kernel image is invalid")                 \
    X(ERROR_INVALID_CONTEXT, 201, "invalid device context")                    \
    X(ERROR_NO_BINARY_FOR_GPU, 209, "the kernel image is for another device")  \
    X(ERROR_INVALID_HANDLE, 400, "invalid resource handle")                    \
    X(ERROR_NOT_FOUND, 500, "there is no such symbol")                         \
    X(ERROR_NOT_READY, 600, "the work has not finished")                       \
    X(ERROR_ILLEGAL_ADDRESS, 700, "a kernel used an illegal address")          \
    X(ERROR_LAUNCH_TIMEOUT, 702, "a kernel ran for too long")                  \
    X(ERROR_CONTEXT_IS_DESTROYED, 709, "the context is destroyed")             \
    X(ERROR_HOST_MEMORY_ALREADY_REGISTERED, 712, "the memory is registered")   \
    X(ERROR_HOST_MEMORY_NOT_REGISTERED, 713, "the memory is not registered")   \
    X(ERROR_ILLEGAL_INSTRUCTION, 715, "a kernel ran an illegal instruction")   \
    X(ERROR_MISALIGNED_ADDRESS, 716, "a kernel used a misaligned address")     \
    X(ERROR_LAUNCH_FAILED, 719, "unspecified launch failure")                  \
    X(ERROR_NOT_SUPPORTED, 801, "the operation is not supported")

enum Status : int {
#define X(name, number, text) name = number,
    FAKE_STATUSES(X)
#undef X
};

struct StatusText {
    Status status;
    const char* name;
    const char* description;
};

constexpr StatusText STATUS_TEXTS[] = {
#define X(name, number, text) {name, "CUDA_" #name, text},
    FAKE_STATUSES(X)
#undef X
};

// A mistake of the caller's has a reason, which is printed. What a correct program can meet, such as a full
// card, has none.
struct Error {
    Status status;
    std::string reason = {};
};

inline void require(bool condition, Status status, const char* reason = "") {
    if (!condition) throw Error{status, reason};
}

}  // namespace fake
