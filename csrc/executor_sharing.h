// Decides which kernels of a run the threads share.
//
// Whether a kernel of a few microseconds gains from threads depends on how fast the cores exchange
// cache lines, which differs between machines, and on a virtual one from minute to minute. So short
// runs try each way now and then. No kernel's result depends on the number of threads.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>

namespace graphtap::executor {

// All in floating-point operations. A grain is the least work that is worth giving to a thread.
constexpr std::array<int64_t, 3> kGrains = {60'000, 600'000, std::numeric_limits<int64_t>::max()};
constexpr int64_t kLeastSharedRun = 500'000, kLargestTimedRun = 200'000'000;

// For one run of kernels, at one order of size. Needs the GIL.
class GrainTrials {
 public:
  int64_t grain() const { return kGrains[on_trial() ? calls_ / kCallsEach : best_]; }

  void record(double seconds_per_work) {
    if (on_trial()) {
      double& fastest = fastest_[calls_ / kCallsEach];
      fastest = calls_ % kCallsEach ? std::min(fastest, seconds_per_work) : seconds_per_work;
    }
    if (++calls_ == kTrialCalls) best_ = std::ranges::min_element(fastest_) - fastest_.begin();
    if (calls_ == period_) calls_ = 0, period_ = std::min(period_ * 2, kLongestPeriod);
  }

 private:
  // The first calls after a change move weights between the cores' caches, and may have to wake the
  // pool.
  static constexpr int kCallsEach = 4, kTrialCalls = kCallsEach * kGrains.size(),
                       kLongestPeriod = 1024;

  bool on_trial() const { return calls_ < kTrialCalls; }

  std::array<double, kGrains.size()> fastest_ = {};
  int calls_ = 0, period_ = 64, best_ = 0;
};

}  // namespace graphtap::executor
