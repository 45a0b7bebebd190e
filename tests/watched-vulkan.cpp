// Stands in for Vulkan's loader, and passes every call on to the real one, which WATCHED_LOADER names.
//
// At its exit, the process writes its counts of submissions and waits since its first replayable command
// buffer to calls.txt. With WATCHED_LOSS=N, the device is lost from the Nth of those submissions on.
#include <dlfcn.h>

#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string_view>

namespace {

constexpr int ERROR_DEVICE_LOST = -4;
constexpr uint32_t SIMULTANEOUS_USE = 4;

struct BeginInfo {
    int type;
    const void* next;
    uint32_t flags;
};

using Find = void* (*)(void*, const char*);
Find find_for_device;
int (*real_begin)(void*, const BeginInfo*);
int (*real_submit)(void*, uint32_t, const void*, uint64_t);
int (*real_wait)(void*, const void*, uint64_t);
std::atomic<long> replayable, submissions, waits;

int begin(void* buffer, const BeginInfo* description) {
    replayable += (description->flags & SIMULTANEOUS_USE) != 0;
    return real_begin(buffer, description);
}

int submit(void* queue, uint32_t count, const void* work, uint64_t fence) {
    const char* loss = std::getenv("WATCHED_LOSS");
    if (replayable > 0 && ++submissions >= (loss ? std::atol(loss) : INT64_MAX)) return ERROR_DEVICE_LOST;
    return real_submit(queue, count, work, fence);
}

int wait(void* device, const void* target, uint64_t timeout) {
    waits += replayable > 0;
    return real_wait(device, target, timeout);
}

template <class Function> void* replace(Function& real, void* found, Function own) {
    real = reinterpret_cast<Function>(found);
    return reinterpret_cast<void*>(own);
}

void* find_watched(void* device, const char* name) {
    void* found = find_for_device(device, name);
    if (std::string_view(name) == "vkBeginCommandBuffer") return replace(real_begin, found, begin);
    if (std::string_view(name) == "vkQueueSubmit2") return replace(real_submit, found, submit);
    if (std::string_view(name) == "vkWaitSemaphores") return replace(real_wait, found, wait);
    return found;
}

[[gnu::destructor]] void report() {
    if (FILE* file = std::fopen("calls.txt", "w")) {
        std::fprintf(file, "[%ld, %ld, %ld]", replayable.load(), submissions.load(), waits.load());
        std::fclose(file);
    }
}

} // namespace

extern "C" void* vkGetInstanceProcAddr(void* instance, const char* name) {
    static const auto find =
        reinterpret_cast<Find>(dlsym(dlopen(std::getenv("WATCHED_LOADER"), RTLD_NOW), __func__));
    void* found = find(instance, name);
    return std::string_view(name) == "vkGetDeviceProcAddr" ? replace(find_for_device, found, find_watched)
                                                           : found;
}
