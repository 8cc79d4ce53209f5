// Threads and memory for the executor.
#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>
#ifdef __GLIBC__
#include <malloc.h>
#endif

#include <atomic>
#include <cstdlib>

#include "executor.h"

namespace graphtap::executor {
namespace {

constexpr size_t kHugePage = 2 << 20, kLargeArena = 16 << 20;

void (*start_region)(void (*)(void*), void*, unsigned, unsigned);
int (*this_thread)();
int (*team_size)();
int (*pool_size)();
std::atomic<bool> pool_started;
bool pool_lost;

template <class Member>
void in_parallel(int threads, Member member) {
  pool_started.store(true, std::memory_order_relaxed);
  const auto join = [](void* data) { (*static_cast<Member*>(data))(this_thread(), team_size()); };
  start_region(join, &member, threads, 0);
}

}  // namespace

bool threads_are_worthwhile() { return start_region && !pool_lost && !team::is_paused(); }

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
  team::Run<Instruction> run(kernels.data(), kernels.size(), words, grain, seconds);
  run.on(threads, [](int size, auto member) { in_parallel(size, member); });
  return !run.failed();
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
