#version 460
#extension GL_GOOGLE_include_directive : require
// How a card exchanges activations through host memory. Vulkan promises nothing of what a running shader and
// the host see of each other's writes, so there are no flags here, and the hand-off is by events.
#include "common.glsl"

ARGUMENTS(InputsArguments, fetching);
ARGUMENTS(SendArguments, sending);
ARGUMENTS(ReceiveArguments, receiving);
REFERENCE(Entries, InputEntry, 16);

const int MESSAGE_PARTS = 3;

#define EACH_WORD(i, count) for (int i = BLOCK.x * THREADS + THREAD; i < count; i += grid.x * THREADS)

void fetch_inputs() {
    Ints list = Ints(fetching.list);
    for (int index = BLOCK.y; index < list.at[0]; index += grid.y) {
        const InputEntry entry = Entries(fetching.list).at[1 + index];
        Ints to = Ints(packUint2x32(uvec2(entry.low, entry.high)));
        EACH_WORD(i, entry.count) to.at[i] = list.at[entry.start + i];
    }
}

void send() {
    int start = 0;
    for (int index = 0; index < MESSAGE_PARTS; index++) {
        const MessagePart part = sending.parts[index];
        EACH_WORD(i, part.count) Ints(sending.contents).at[start + i] = Ints(part.words).at[i];
        start += part.count;
    }
}

void receive() {
    int start = 0;
    for (int index = 0; index < MESSAGE_PARTS; index++) {
        const MessagePart part = receiving.parts[index];
        EACH_WORD(i, (part.words != 0 ? part.count : 0)) {
            const int word = Ints(receiving.contents).at[start + i];
            if (receiving.adds == 0) Ints(part.words).at[i] = word;
            else
                store_result(part.words, i, Floats(part.words).at[i] + intBitsToFloat(word),
                             receiving.fused_add);
        }
        start += part.count;
    }
}

void main() {
    if (KERNEL == FETCH_INPUTS) fetch_inputs();
    else if (KERNEL == SEND) send();
    else receive();
}
