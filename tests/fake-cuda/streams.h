// Streams, and the three schedules that run their work.
//
// The two lazy ones put off all work until something forces it. The thread that forces work runs it, holding
// the driver's lock. A wait can only name work that was submitted before it, so that thread never needs
// another one in order to finish. Under the free schedule, a thread of the driver's own runs all work as soon
// as it can.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>

#include "card.h"
#include "estimate.h"
#include "lock.h"

namespace fake {

struct Stream;

// A point in a stream, which is what an event holds. An empty one has been reached.
struct Marker {
    std::shared_ptr<Stream> stream;
    uint64_t position = 0;
    Estimate::StepId step = 0;

    bool reached() const;
};

// Work, or else a wait.
struct Operation {
    uint64_t sequence;
    std::function<void()> work;
    Marker awaited;
};

struct Stream : std::enable_shared_from_this<Stream> {
    // The legacy stream and the blocking streams of a card wait for each other.
    enum class Kind { legacy, blocking, non_blocking };

    Stream(Card& card, Kind kind) : card(card), kind(kind) {}

    Card& card;
    Kind kind;
    bool has_launched = false;
    // Snapshots of pageable memory that wait to be uploaded.
    size_t staged_bytes = 0;
    std::deque<Operation> pending;
    uint64_t completed = 0;
    Estimate::StepId last_step = 0;

    Marker end() { return {shared_from_this(), completed + pending.size(), last_step}; }
};

inline bool Marker::reached() const { return !stream || stream->completed >= position; }

class Scheduler {
  public:
    Lock lock;
    Estimate estimate;

    void start() {
        if (settings().schedule == Schedule::free) std::thread([this] { run_freely(); }).detach();
    }

    // Returns the work's step in the estimate.
    Estimate::StepId submit(Stream& stream, Resource resource, std::function<void()> work) {
        order_with_legacy_stream(stream);
        push(stream, std::move(work), {});
        return stream.last_step = estimate.add(stream.card.index, resource, stream.last_step, 0);
    }

    void submit_copy(Stream& stream, Resource resource, size_t bytes, std::function<void()> work) {
        estimate.add_submission();
        estimate.set_cost(submit(stream, resource, std::move(work)), bytes);
    }

    void submit_wait(Stream& stream, const Marker& awaited) {
        stream.last_step = estimate.add(stream.card.index, Resource::none, stream.last_step, awaited.step);
        if (!awaited.reached()) push(stream, nullptr, awaited);
    }

    // The point after all that has been submitted to the stream.
    Marker mark(Stream& stream) {
        order_with_legacy_stream(stream);
        return stream.end();
    }

    void force(const Marker& marker) {
        estimate.add_host_wait(marker.step);
        if (marker.reached()) return;
        switch (settings().schedule) {
        case Schedule::laziest:
            run_until(marker);
            break;
        case Schedule::newest_first:
            run_newest_first();
            break;
        case Schedule::free:
            for (Marker own = marker; !own.reached();) lock.sleep_briefly();
        }
        forget_idle_streams();
    }

    void force(Stream& stream) { force(mark(stream)); }

    void force(const Card& card) {
        for (const auto& stream : std::vector(busy)) {
            if (&stream->card == &card) force(stream->end());
        }
    }

  private:
    void push(Stream& stream, std::function<void()> work, const Marker& awaited) {
        if (std::ranges::count(busy, stream.shared_from_this()) == 0)
            busy.push_back(stream.shared_from_this());
        stream.pending.push_back({++sequence, std::move(work), awaited});
        has_work.notify_one();
    }

    void forget_idle_streams() {
        std::erase_if(busy, [](const auto& stream) { return stream->pending.empty(); });
    }

    void order_with_legacy_stream(Stream& stream) {
        if (stream.kind == Stream::Kind::non_blocking) return;
        for (const auto& other : std::vector(busy)) {
            bool opposite = other->kind != stream.kind && other->kind != Stream::Kind::non_blocking;
            if (opposite && &other->card == &stream.card) submit_wait(stream, other->end());
        }
    }

    static bool is_blocked(const Stream& stream) {
        Plant ignores_waits = stream.has_launched ? Plant::missing_wait : Plant::early_reuse;
        return settings().plant != ignores_waits && !stream.pending.front().awaited.reached();
    }

    // Returns false if the work is a kernel that has paused.
    static bool run_front(Stream& stream) {
        Operation& operation = stream.pending.front();
        try {
            if (operation.work && stream.card.sticky == SUCCESS) operation.work();
        } catch (const Error& error) {
            bool has_paused = error.status == ERROR_NOT_READY;
            if (has_paused && settings().schedule == Schedule::free) return false;
            std::fprintf(stderr, "fake CUDA: card %zu: %s\n", stream.card.index, error.reason.c_str());
            stream.card.sticky = has_paused ? ERROR_LAUNCH_TIMEOUT : error.status;
        }
        stream.pending.pop_front();
        ++stream.completed;
        return true;
    }

    [[noreturn]] void run_freely() {
        lock.lock();
        for (;;) {
            has_work.wait(lock, [&] { return !busy.empty(); });
            bool has_progressed = false;
            for (const auto& stream : std::vector(busy)) {
                if (!stream->pending.empty() && !is_blocked(*stream)) has_progressed |= run_front(*stream);
                DeviceMemory::close_any();
                lock.let_others_go_first();
            }
            forget_idle_streams();
            if (!has_progressed) lock.sleep_briefly();
        }
    }

    static void run_until(const Marker& marker) {
        while (!marker.reached()) {
            Stream& stream = *marker.stream;
            if (is_blocked(stream)) run_until(stream.pending.front().awaited);
            run_front(stream);
        }
    }

    void run_newest_first() {
        // A wait that is over goes before any work, so that the work behind it competes with its own age.
        auto rank = [](const Stream& stream) {
            const Operation& front = stream.pending.front();
            return front.work ? front.sequence : UINT64_MAX;
        };
        for (;;) {
            Stream* newest = nullptr;
            for (const auto& stream : busy) {
                if (stream->pending.empty() || is_blocked(*stream)) continue;
                if (!newest || rank(*stream) > rank(*newest)) newest = stream.get();
            }
            if (!newest) return;
            run_front(*newest);
        }
    }

    // The streams with pending work, which still runs if they are destroyed.
    std::vector<std::shared_ptr<Stream>> busy;
    uint64_t sequence = 0;
    std::condition_variable_any has_work;
};

} // namespace fake
