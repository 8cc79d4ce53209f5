// Threads and memory for the executor. A run of kernels is one parallel region, with spinning
// barriers inside.
#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#ifdef __GLIBC__
#include <malloc.h>
#endif

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <new>

#include "executor.h"

namespace graphtap::executor {
namespace {

constexpr int kSpinsBeforeYield = 400;
// A region that loses this many seconds, and more than its threads gained, has met a busy machine,
// where a thread waits a whole time slice for another. Plans then run on one thread, for some times
// as long as was lost.
constexpr double kStall = 1e-3, kPauseFactor = 8, kLongestPause = 0.25;
constexpr size_t kHugePage = 2 << 20, kLargeArena = 16 << 20;

using Kernel = int(const int64_t* arguments, int thread, int threads);

void (*start_region)(void (*)(void*), void*, unsigned, unsigned);
int (*this_thread)();
int (*team_size)();
int (*pool_size)();
std::atomic<bool> pool_started;
bool pool_lost;
std::atomic<double> paused_until;

struct Run {
  std::span<const Instruction> kernels;
  const int64_t* words;
  int64_t grain;
  double* seconds;
  double busy_seconds = 0;  // of the calling thread
  alignas(64) std::atomic<bool> bad = false;
  alignas(64) std::atomic<int64_t> arrivals = 0;

  int threads_for(const Instruction& kernel, int threads) const {
    return threads == 1 ? 1
                        : static_cast<int>(
                              std::clamp<int64_t>(words[kernel.operands[1]] / grain, 1, threads));
  }

  // Returns the seconds that it waited, if that was long.
  double wait_for(int64_t count) {
    arrivals.fetch_add(1, std::memory_order_acq_rel);
    const auto all_here = [&] { return arrivals.load(std::memory_order_acquire) >= count; };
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

  void call(const Instruction& kernel, int thread, int threads) {
    const auto pairs = kernel.operands.subspan(2);
    auto* arguments = static_cast<int64_t*>(__builtin_alloca(pairs.size() / 2 * sizeof(int64_t)));
    for (size_t i = 0; i < pairs.size(); i += 2)
      arguments[i / 2] = words[pairs[i]] + words[pairs[i + 1]];
    try {
      if (reinterpret_cast<Kernel*>(words[kernel.operands[0]])(arguments, thread, threads))
        bad = true;
    } catch (const std::bad_alloc&) {
      bad = true;
    }
  }

  // After bad data the threads skip the kernels but still meet at each barrier, so that none waits
  // for ever. Returns the seconds spent in long waits.
  double work(int thread, int threads) {
    double waited = 0;
    int64_t expected = 0;
    double last = seconds ? now() : 0;
    int busy = threads_for(kernels[0], threads);
    for (size_t i = 0; i < kernels.size(); ++i) {
      if (thread < busy && !bad.load(std::memory_order_relaxed)) call(kernels[i], thread, busy);
      const bool more = i + 1 < kernels.size();
      const int next = more ? threads_for(kernels[i + 1], threads) : 1;
      if ((more || seconds) && std::max(busy, next) > 1) waited += wait_for(expected += threads);
      busy = next;
      if (seconds && thread == 0) {
        const double start = std::exchange(last, now());
        seconds[i] += last - start;
      }
    }
    return waited;
  }

  void work_together(int threads) {
    pool_started.store(true, std::memory_order_relaxed);
    const auto member = [](void* data) {
      auto& run = *static_cast<Run*>(data);
      const int thread = this_thread();
      const double start = now(), waited = run.work(thread, team_size());
      if (thread == 0) run.busy_seconds = now() - start - waited;
    };
    const double start = now();
    start_region(member, this, threads, 0);
    const double end = now(), lost = end - start - busy_seconds * threads;
    if (lost > kStall) paused_until = end + std::min(lost * kPauseFactor, kLongestPause);
  }
};

}  // namespace

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

bool threads_are_worthwhile() { return start_region && !pool_lost && now() >= paused_until; }

void connect_thread_pool(void* torch_library) {
  this_thread = reinterpret_cast<decltype(this_thread)>(dlsym(torch_library, "omp_get_thread_num"));
  team_size = reinterpret_cast<decltype(team_size)>(dlsym(torch_library, "omp_get_num_threads"));
  pool_size = reinterpret_cast<decltype(pool_size)>(dlsym(torch_library, "omp_get_max_threads"));
  if (!this_thread || !team_size || !pool_size) return;
  start_region = reinterpret_cast<decltype(start_region)>(dlsym(torch_library, "GOMP_parallel"));
}

void watch_forks() {
  // Before the first plan is made, nothing is known of the pool.
  pthread_atfork(nullptr, nullptr,
                 [] { pool_lost |= pool_started || !pool_size || pool_size() > 1; });
}

bool run_kernels(std::span<const Instruction> kernels, const int64_t* words, int threads,
                 int64_t grain, double* seconds) {
  Run run{kernels, words, grain, seconds};
  const auto is_shared = [&](const Instruction& kernel) {
    return run.threads_for(kernel, threads) > 1;
  };
  if (threads > 1 && std::ranges::any_of(kernels, is_shared)) {
    run.work_together(threads);
  } else {
    run.work(0, 1);
  }
  return !run.bad;
}

void* Arena::reserve(size_t bytes) {
  if (!idle_.empty()) {
    memory_ = idle_.back();
    idle_.pop_back();
  }
  if (memory_.start && memory_.bytes >= bytes) return memory_.start;
  std::free(memory_.start);
#ifdef __GLIBC__
  // It would come on top of the pages that calls on ATen have freed.
  if (bytes >= kLargeArena) malloc_trim(0);
#endif
  // With room to grow, since sizes that vary tend to rise a little on every call.
  const size_t alignment = bytes >= kHugePage / 4 ? kHugePage : 4096;
  const size_t rounded = (bytes + bytes / 8 + alignment) / alignment * alignment;
  memory_ = {std::aligned_alloc(alignment, rounded), rounded};
#ifdef MADV_HUGEPAGE
  if (memory_.start && alignment == kHugePage) madvise(memory_.start, rounded, MADV_HUGEPAGE);
#endif
  return memory_.start;
}

Arena::~Arena() {
  if (memory_.start) idle_.push_back(memory_);
}

void Arena::release_idle() {
  for (const Memory& memory : idle_) std::free(memory.start);
  idle_.clear();
}

PyObject* release_arenas(PyObject*, PyObject*) {
  Arena::release_idle();
  Py_RETURN_NONE;
}

}  // namespace graphtap::executor
