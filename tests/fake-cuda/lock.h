// The driver's one lock. Under the free schedule, the thread that runs the work lets every caller go first.
#pragma once

#include <atomic>
#include <mutex>
#include <thread>

namespace fake {

class Lock {
  public:
    void lock() {
        ++waiting;
        mutex.lock();
        --waiting;
    }

    void unlock() { mutex.unlock(); }

    void let_others_go_first() {
        if (waiting == 0) return;
        unlock();
        while (waiting > 0) std::this_thread::yield();
        lock();
    }

    void sleep_briefly() {
        unlock();
        std::this_thread::sleep_for(std::chrono::microseconds(10));
        lock();
    }

  private:
    std::mutex mutex;
    std::atomic<unsigned> waiting = 0;
};

} // namespace fake
