// An estimate of how long the recorded work would take on cards of given speeds, and of what would be idle.
//
// A call that submits work takes the host one launch's latency. A kernel takes that latency, and then the
// longer of its loads of weights at the memory's speed and its products at the tensor cores'. A copy takes
// its bytes at the link's speed. All else is taken to be free: the host's computing, its copies, and a
// kernel's other work. Waits for flags are not followed, so the estimate is for the hand-off by events.
#pragma once

#include <algorithm>
#include <map>

#include "settings.h"

namespace fake {

// In the order of their names in the report.
enum class Resource { kernels, upload, download, none };

class Estimate {
  public:
    // An index into the steps. The first stands for the start.
    using StepId = size_t;

    static bool is_on() { return !settings().speeds.empty(); }

    // Work or a wait in a stream, which follows two earlier steps.
    StepId add(size_t card, Resource resource, StepId previous, StepId awaited) {
        if (!is_on()) return 0;
        steps.push_back({Kind::stream, gettid(), card, resource, previous, awaited});
        return steps.size() - 1;
    }

    void add_host_wait(StepId awaited) {
        if (is_on()) steps.push_back({Kind::host_wait, gettid(), 0, Resource::none, 0, awaited});
    }

    void add_submission() {
        if (is_on()) steps.push_back({Kind::submission, gettid()});
    }

    void set_cost(StepId step, double bytes, double tensor_products = 0) {
        if (step == 0) return;
        steps[step].bytes = bytes;
        steps[step].tensor_products = tensor_products;
    }

    void write(FILE* file) const {
        std::vector<Usage> usages(settings().card_bytes.size() * RESOURCES);
        double seconds = std::max(schedule(usages), 1e-12);
        std::fprintf(file, R"({"critical_path_seconds":%.9g,"cards":[)", seconds);
        for (size_t index = 0; index < usages.size(); ++index) {
            constexpr const char* NAMES[RESOURCES] = {"kernels", "upload", "download"};
            double busy = usages[index].busy_seconds;
            std::fprintf(file, R"(%s"%s":{"busy_seconds":%.9g,"idle_share":%.6f})",
                         index == 0               ? "{"
                         : index % RESOURCES == 0 ? "},{"
                                                  : ",",
                         NAMES[index % RESOURCES], busy, 1 - busy / seconds);
        }
        std::fputs("}]}", file);
    }

  private:
    static constexpr size_t RESOURCES = 3;
    static constexpr double TENSOR_PRODUCTS_PER_SECOND = 100e12;
    // A copy engine takes turns between streams, so a copy that is this short does not queue behind another
    // stream's.
    static constexpr double SHORT_COPY_SECONDS = 10e-6;

    enum class Kind { stream, host_wait, submission };

    struct Step {
        Kind kind = Kind::host_wait;
        pid_t thread = 0;
        size_t card = 0;
        Resource resource = Resource::none;
        StepId previous = 0, awaited = 0;
        double bytes = 0, tensor_products = 0;
    };

    struct Usage {
        double busy_seconds = 0, free_from = 0;
    };

    static double launch_seconds() { return settings().speeds[2] * 1e-9; }

    static double seconds_of(const Step& step) {
        if (step.resource != Resource::kernels) return step.bytes / settings().speeds[1];
        return launch_seconds() +
               std::max(step.bytes / settings().speeds[0], step.tensor_products / TENSOR_PRODUCTS_PER_SECOND);
    }

    // Returns when the last step ends.
    double schedule(std::vector<Usage>& usages) const {
        std::vector<double> ends(steps.size(), 0);
        std::map<pid_t, double> clocks;
        pid_t main_thread = steps.size() > 1 ? steps[1].thread : 0;
        for (StepId id = 1; id < steps.size(); ++id) {
            const Step& step = steps[id];
            // Another thread is given its work by the first.
            double& clock = clocks[step.thread];
            clock = std::max(clock, clocks[main_thread]);
            double start = std::max({clock, ends[step.previous], ends[step.awaited]});
            if (step.kind != Kind::stream) {
                ends[id] = clock = start + (step.kind == Kind::submission ? launch_seconds() : 0);
            } else if (step.resource == Resource::none) {
                ends[id] = start;
            } else {
                Usage& usage = usages[step.card * RESOURCES + static_cast<size_t>(step.resource)];
                bool queues = step.resource == Resource::kernels || seconds_of(step) > SHORT_COPY_SECONDS;
                ends[id] = (queues ? std::max(start, usage.free_from) : start) + seconds_of(step);
                usage.busy_seconds += seconds_of(step);
                if (queues) usage.free_from = ends[id];
            }
        }
        return std::ranges::max(ends);
    }

    std::vector<Step> steps = {Step{}};
};

} // namespace fake
