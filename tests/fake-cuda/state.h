// All that the driver knows, behind one lock, and the tables that turn the caller's handles into objects.
#pragma once

#include "executor.h"
#include "host_memory.h"
#include "streams.h"

namespace fake {

// The API's opaque pointers. No number is used twice, so a stale handle is always noticed.
using Handle = uintptr_t;
inline Handle last_handle = 0x1000;

template <class Object> struct Handles {
    std::map<Handle, std::shared_ptr<Object>> objects;

    Handle add(std::shared_ptr<Object> object) {
        objects[++last_handle] = std::move(object);
        return last_handle;
    }

    Object& find(Handle handle) const {
        auto found = objects.find(handle);
        require(found != objects.end(), ERROR_INVALID_HANDLE, "the handle is unknown or was destroyed");
        return *found->second;
    }

    Object& find_on(const Card& card, Handle handle) const {
        Object& object = find(handle);
        require(&object.card == &card, ERROR_INVALID_HANDLE, "the handle belongs to another context");
        return object;
    }

    void destroy(Handle handle) {
        const Card& card = find(handle).card;
        objects.erase(handle);
        card.require_healthy();
    }

    void destroy_all_of(const Card& card) {
        std::erase_if(objects, [&](const auto& entry) { return &entry.second->card == &card; });
    }
};

struct Event {
    Card& card;
    Marker recorded = {};
    unsigned fruitless_queries = 0;
};

// A chain of kernels. A graph that is being built belongs to no card yet.
struct Graph {
    std::vector<Launch> launches;
    Handle last_node = 0;
};

struct ExecutableGraph {
    Card& card;
    std::vector<Launch> launches;
};

struct HostThread {
    Card* context = nullptr;
    bool has_launched = false;
    size_t synchronizations = 0;
    // Of all functions, by the card whose context was current afterwards.
    std::map<const Card*, size_t> calls;
};

struct State {
    bool initialized = false;
    long calls_of_failing_function = 0;

    std::deque<Card> cards;
    // By ordinal: NVIDIA's, and AMD's.
    std::vector<Card*> visible_cards, visible_amd_cards;
    std::deque<HostThread> threads;
    // The two makers' drivers know nothing of each other's page locks.
    HostMemory host_memories[2];
    Scheduler scheduler;

    std::map<const Card*, std::shared_ptr<Stream>> legacy_streams;
    Handles<Stream> streams;
    Handles<Event> events;
    Handles<Module> modules;
    Handles<Function> functions;
    Handles<Graph> graphs;
    Handles<ExecutableGraph> executable_graphs;

    void add_cards() {
        for (size_t index = 0; index < settings().card_bytes.size(); ++index) {
            Card& card = cards.emplace_back(Card{index});
            legacy_streams[&card] = std::make_shared<Stream>(card, Stream::Kind::legacy);
        }
    }

    HostMemory& host_memory(const Card& card) { return host_memories[card.is_amd()]; }

    HostThread& thread() {
        thread_local HostThread* own = &threads.emplace_back();
        return *own;
    }

    Card& device(int ordinal) const {
        require(static_cast<size_t>(ordinal) < visible_cards.size(), ERROR_INVALID_DEVICE);
        return *visible_cards[ordinal];
    }

    // The card of this thread's context, which must not have failed.
    Card& card() {
        Card* card = thread().context;
        require(card != nullptr, ERROR_INVALID_CONTEXT, "this thread has no current context");
        require(card->retains > 0, ERROR_CONTEXT_IS_DESTROYED, "the current context was released");
        card->require_healthy();
        return *card;
    }

    // Both 0 and 1 name the legacy stream.
    Stream& stream(Handle handle) {
        return handle <= 1 ? *legacy_streams.at(&card()) : streams.find_on(card(), handle);
    }

    // Counts the wait even if there is nothing to wait for, since the program could not know that.
    template <class Work> void synchronize(Work& work, const Card& card) {
        ++thread().synchronizations;
        scheduler.force(work);
        card.require_healthy();
    }

    void destroy_context(Card& card) {
        scheduler.force(card);
        executable_graphs.destroy_all_of(card);
        functions.destroy_all_of(card);
        modules.destroy_all_of(card);
        events.destroy_all_of(card);
        streams.destroy_all_of(card);
        host_memory(card).remove_all_of(card);
        card.memory.free_all();
        card.modules = 0;
        card.sticky = SUCCESS;
    }
};

// It is never destroyed, since other threads may call the driver while the process exits.
inline State& state = *new State;

} // namespace fake
