// Turns a crash or an endless loop in a kernel into an error of its launch. Outside a kernel, a signal goes
// to the handler that the program had.
#pragma once

#include <setjmp.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

#include <atomic>
#include <cstdarg>
#include <cstdio>

#include "errors.h"

namespace fake::traps {

// A block that has used this much CPU time is taken to be stuck.
constexpr time_t BLOCK_LIMIT_SECONDS = 20;

inline sigjmp_buf escape;
inline Status status;
inline char reason[512];
// The thread that is running a block, if one is.
inline std::atomic<pid_t> guarded_thread;
inline std::atomic<bool> block_finished;
inline struct sigaction previous_actions[NSIG];

// Leaves the block that `Guard::run` is running. No destructor runs on the way.
[[noreturn, gnu::format(printf, 2, 3)]] inline void abandon(Status failure, const char* format, ...) {
    va_list arguments;
    va_start(arguments, format);
    std::vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    status = failure;
    siglongjmp(escape, 1);
}

inline void on_signal(int number, siginfo_t* details, void* context) {
    bool in_kernel = guarded_thread == gettid();
    if (details->si_code == SI_TIMER && details->si_value.sival_ptr == &block_finished) {
        if (in_kernel && !block_finished.exchange(false)) abandon(ERROR_LAUNCH_TIMEOUT, "it does not end");
        return;
    }
    if (in_kernel && details->si_code > 0) {
        if (number == SIGFPE) abandon(ERROR_LAUNCH_FAILED, "an integer division by zero");
        if (number == SIGILL) abandon(ERROR_ILLEGAL_INSTRUCTION, "an illegal instruction");
        abandon(ERROR_ILLEGAL_ADDRESS, "the address %p is not in this card's memory", details->si_addr);
    }
    if (number == SIGSEGV && details->si_code == SEGV_PKUERR) {
        dprintf(STDERR_FILENO, "fake CUDA: the host used the device address %p\n", details->si_addr);
    }
    const struct sigaction& previous = previous_actions[number];
    if (previous.sa_handler == SIG_DFL) {
        signal(number, SIG_DFL);
        raise(number);
    } else if (previous.sa_handler != SIG_IGN) {
        if (previous.sa_flags & SA_SIGINFO) previous.sa_sigaction(number, details, context);
        else previous.sa_handler(number);
    }
}

inline void install() {
    struct sigaction action = {};
    action.sa_sigaction = on_signal;
    // The handler is left by a jump that does not restore the mask, so the signal must not be blocked.
    action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER | SA_RESTART;
    for (int number : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGVTALRM}) {
        sigaction(number, &action, &previous_actions[number]);
    }
}

// Watches the calling thread for the length of one launch.
class Guard {
  public:
    Guard() {
        sigevent event = {};
        event.sigev_notify = SIGEV_THREAD_ID;
        event.sigev_signo = SIGVTALRM;
        event.sigev_value.sival_ptr = &block_finished;
        event._sigev_un._tid = thread;
        has_timer = timer_create(CLOCK_THREAD_CPUTIME_ID, &event, &timer) == 0;
        itimerspec period = {{BLOCK_LIMIT_SECONDS, 0}, {BLOCK_LIMIT_SECONDS, 0}};
        block_finished = false;
        if (has_timer) timer_settime(timer, 0, &period, nullptr);
    }

    Guard(const Guard&) = delete;

    ~Guard() {
        if (has_timer) timer_delete(timer);
    }

    // Throws if the block is abandoned.
    void run(void (*block)()) const {
        if (sigsetjmp(escape, 0) != 0) {
            guarded_thread = 0;
            throw Error{status, reason};
        }
        guarded_thread = thread;
        block();
        guarded_thread = 0;
        block_finished = true;
    }

  private:
    pid_t thread = gettid();
    timer_t timer;
    bool has_timer;
};

}  // namespace fake::traps
