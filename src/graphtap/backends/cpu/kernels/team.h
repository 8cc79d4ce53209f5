// How a team of threads runs consecutive kernels: in one parallel region, with spinning barriers
// between them. The executor and the runtime of a bundle both use it.
#pragma once

#include <sched.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <iterator>
#include <limits>
#include <new>
#include <utility>

namespace graphtap::team {

// Returns whether it met data that it cannot handle.
using Kernel = int(const int64_t* arguments, int thread, int threads);

inline double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// All in floating-point operations. A grain is the least work that is worth giving to a thread.
constexpr std::array<int64_t, 3> kGrains = {60'000, 600'000, std::numeric_limits<int64_t>::max()};
constexpr int64_t kLeastSharedRun = 500'000, kLargestTimedRun = 200'000'000;

// Whether a kernel of a few microseconds gains from threads depends on how fast the cores exchange
// cache lines, which differs between machines, and on a virtual one from minute to minute. So short
// runs try each grain now and then. No kernel's result depends on the number of threads.
//
// This is for one run of kernels, at one order of size. It takes no lock.
class GrainTrials {
 public:
  int64_t grain() const { return kGrains[on_trial() ? calls_ / kCallsEach : best_]; }

  void record(double seconds_per_work) {
    if (on_trial()) {
      double& fastest = fastest_[calls_ / kCallsEach];
      fastest = calls_ % kCallsEach ? std::min(fastest, seconds_per_work) : seconds_per_work;
    }
    if (++calls_ == kTrialCalls)
      best_ = std::min_element(fastest_.begin(), fastest_.end()) - fastest_.begin();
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

// A region that loses this many seconds, and more than its threads gained, has met a busy machine,
// where a thread waits a whole time slice for another. Kernels then run on one thread, for some
// times as long as was lost.
constexpr double kStall = 1e-3, kPauseFactor = 8, kLongestPause = 0.25;
inline std::atomic<double> paused_until;

inline bool is_paused() { return now() < paused_until; }

// A Launch has `operands`, which are indices of words: the kernel's address, its work, and then for
// each argument two words whose sum it is.
template <class Launch>
class Run {
 public:
  // A kernel gets a thread for each `grain` of its work. Each one's time is added to `seconds`,
  // unless that is null.
  Run(const Launch* launches, size_t count, const int64_t* words, int64_t grain, double* seconds)
      : launches_(launches), count_(count), words_(words), grain_(grain), seconds_(seconds) {}

  // in_parallel(threads, member) must call member(thread, threads) on each thread of a team.
  template <class InParallel>
  void on(int threads, InParallel in_parallel) {
    const auto is_shared = [&](const Launch& launch) { return threads_for(launch, threads) > 1; };
    if (threads == 1 || std::none_of(launches_, launches_ + count_, is_shared)) {
      work(0, 1);
      return;
    }
    double busy = 0;  // the seconds for which the calling thread works
    const double start = now();
    in_parallel(threads, [&](int thread, int team_size) {
      const double joined = now(), waited = work(thread, team_size);
      if (thread == 0) busy = now() - joined - waited;
    });
    const double end = now(), lost = end - start - busy * threads;
    if (lost > kStall) paused_until = end + std::min(lost * kPauseFactor, kLongestPause);
  }

  // The kernel that met bad data or found no memory, or null.
  const Launch* failed() const { return failed_; }
  bool ran_out_of_memory() const { return ran_out_of_memory_; }

 private:
  static constexpr int kSpinsBeforeYield = 400;

  int threads_for(const Launch& launch, int threads) const {
    if (threads == 1) return 1;
    return std::clamp<int64_t>(words_[std::data(launch.operands)[1]] / grain_, 1, threads);
  }

  // Returns the seconds that it waited, if that was long.
  double wait_for(int64_t count) {
    arrivals_.fetch_add(1, std::memory_order_acq_rel);
    const auto all_here = [&] { return arrivals_.load(std::memory_order_acquire) >= count; };
    for (int spins = 0; spins < kSpinsBeforeYield; ++spins) {
      if (all_here()) return 0;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#endif
    }
    const double start = now();
    while (!all_here()) sched_yield();
    return now() - start;
  }

  void call(const Launch& launch, int thread, int threads) {
    const int32_t* const operands = std::data(launch.operands);
    const size_t count = std::size(launch.operands) / 2 - 1;
    auto* arguments = static_cast<int64_t*>(__builtin_alloca(count * sizeof(int64_t)));
    for (size_t i = 0; i < count; ++i)
      arguments[i] = words_[operands[2 * i + 2]] + words_[operands[2 * i + 3]];
    try {
      if (reinterpret_cast<Kernel*>(words_[operands[0]])(arguments, thread, threads))
        failed_ = &launch;
    } catch (const std::bad_alloc&) {
      ran_out_of_memory_ = true;
      failed_ = &launch;
    }
  }

  // After a failure the threads skip the kernels but still meet at each barrier, so that none waits
  // for ever. Returns the seconds spent in long waits.
  double work(int thread, int threads) {
    double waited = 0;
    int64_t expected = 0;
    double last = seconds_ ? now() : 0;
    int busy = threads_for(launches_[0], threads);
    for (size_t i = 0; i < count_; ++i) {
      if (thread < busy && !failed_.load(std::memory_order_relaxed))
        call(launches_[i], thread, busy);
      const bool more = i + 1 < count_;
      const int next = more ? threads_for(launches_[i + 1], threads) : 1;
      if ((more || seconds_) && std::max(busy, next) > 1) waited += wait_for(expected += threads);
      busy = next;
      if (seconds_ && thread == 0) {
        const double start = std::exchange(last, now());
        seconds_[i] += last - start;
      }
    }
    return waited;
  }

  const Launch* launches_;
  size_t count_;
  const int64_t* words_;
  int64_t grain_;
  double* seconds_;
  alignas(64) std::atomic<const Launch*> failed_ = nullptr;
  std::atomic<bool> ran_out_of_memory_ = false;
  alignas(64) std::atomic<int64_t> arrivals_ = 0;
};

}  // namespace graphtap::team
