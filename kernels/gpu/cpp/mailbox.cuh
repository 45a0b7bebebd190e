// How a card exchanges activations in the middle of a pass, without a call to the driver: through mapped host
// memory. src/backend/gpu/mailbox.rs describes that memory.
#pragma once
#include "common.cuh"

constexpr int MAIL_THREADS = 512, MESSAGE_PARTS = 3;
// Why a pass has failed, as its word in the mailbox says.
constexpr u32 TIMED_OUT = 1;

// A run of words on the card. A message has its parts one after another.
struct MessagePart {
    u32* words;
    u32 count, unused;
};

// Calls `use(i, word i)` for this thread's share of `count` words on the host, with several reads under way
// at once.
template <class Use> INLINE void each_host_word(const u32* words, u32 count, Use use) {
    constexpr u32 BATCH = 4;
    const u32 stride = gridDim.x * MAIL_THREADS;
    for (u32 first = blockIdx.x * MAIL_THREADS + threadIdx.x; first < count; first += BATCH * stride) {
        u32 values[BATCH];
#pragma unroll
        for (u32 i = 0; i < BATCH; i++)
            values[i] = first + i * stride < count ? read_from_host(words + first + i * stride) : 0;
#pragma unroll
        for (u32 i = 0; i < BATCH; i++) {
            if (first + i * stride < count) use(first + i * stride, values[i]);
        }
    }
}

struct InputEntry {
    // The address on the card, in two halves. Then where the words start in the list, and how many they are.
    u32 low, high, start, count;
};

struct InputsArguments {
    // Its first word is the number of entries, which follow from the place of a second entry on.
    const u32* list;
};

// Fetches what the host has prepared for a pass. The grid's y strides over the entries.
KERNEL(fetch_inputs, InputsArguments, MAIL_THREADS) {
    __shared__ u32 header[5];
    constexpr u32 ENTRY_WORDS = sizeof(InputEntry) / sizeof(u32);
    for (u32 index = blockIdx.y;; index += gridDim.y) {
        if (threadIdx.x <= ENTRY_WORDS) {
            const u32 at = threadIdx.x == ENTRY_WORDS ? 0 : (1 + index) * ENTRY_WORDS + threadIdx.x;
            header[threadIdx.x] = read_from_host(arguments.list + at);
        }
        __syncthreads();
        const InputEntry entry = {header[0], header[1], header[2], header[3]};
        const u32 entries = header[ENTRY_WORDS];
        if (index >= entries) return;
        u32* to = (u32*)((u64)entry.high << 32 | entry.low);
        each_host_word(arguments.list + entry.start, entry.count, [&](u32 i, u32 word) { to[i] = word; });
        if (index + gridDim.y >= entries) return;
        __syncthreads();
    }
}

struct SendArguments {
    MessagePart parts[MESSAGE_PARTS];
    // The flag is set to the message's number once all of its contents are there.
    u32 *contents, *flag, *counter;
    u32 number, unused;
};

KERNEL(send, SendArguments, MAIL_THREADS) {
    u32* to = arguments.contents;
#pragma unroll
    for (int index = 0; index < MESSAGE_PARTS; index++) {
        const MessagePart& part = arguments.parts[index];
        for (u32 i = blockIdx.x * MAIL_THREADS + threadIdx.x; i < part.count; i += gridDim.x * MAIL_THREADS) {
            write_to_host(to + i, part.words[i]);
        }
        to += part.count;
    }
    __threadfence_system();
    if (!is_last_block(arguments.counter, gridDim.x) || threadIdx.x != 0) return;
    __threadfence_system();
    write_to_host(arguments.flag, arguments.number);
}

struct ReceiveArguments {
    // A part without an address is skipped.
    MessagePart parts[MESSAGE_PARTS];
    // Without a flag, the launch has been held back until the message was there.
    const u32 *contents, *flag;
    u32* failure;
    FusedAdd fused_add;
    u64 patience_nanoseconds;
    u32 number;
    // Whether the words are floats that are added to those on the card.
    int adds;
};

// Returns whether the message has come. Once a pass has failed, no kernel waits any more.
INLINE bool await_flag(const ReceiveArguments& call) {
    const u64 start = nanoseconds();
    while (read_flag(call.flag) < call.number) {
        if (read_from_host(call.failure)) return false;
        if (nanoseconds() - start > call.patience_nanoseconds) {
            write_to_host(call.failure, TIMED_OUT);
            return false;
        }
        pause_briefly();
    }
    __threadfence_system();
    return true;
}

// Zeros stand in for a message that does not come. They are valid as activations, as choices and as indices.
KERNEL(receive, ReceiveArguments, MAIL_THREADS) {
    __shared__ bool has_come;
    const ReceiveArguments& call = arguments;
    if (threadIdx.x == 0) has_come = !call.flag || await_flag(call);
    __syncthreads();
    const u32* from = call.contents;
#pragma unroll
    for (int index = 0; index < MESSAGE_PARTS; index++) {
        const MessagePart& part = call.parts[index];
        each_host_word(from, part.words ? part.count : 0, [&](u32 i, u32 word) {
            float* sums = (float*)part.words;
            if (call.adds)
                store_result(sums, i, sums[i] + (has_come ? __uint_as_float(word) : 0.0f), call.fused_add);
            else part.words[i] = has_come ? word : 0;
        });
        from += part.count;
    }
}
