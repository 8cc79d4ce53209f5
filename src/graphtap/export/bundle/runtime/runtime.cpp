#include "runtime.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#ifdef _OPENMP
#include <omp.h>
#endif

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <system_error>

// kernels.cpp is compiled once for each of these.
#ifdef __x86_64__
namespace gt_avx512 {
extern graphtap::team::Kernel* const kernels[];
}
namespace gt_avx2 {
extern graphtap::team::Kernel* const kernels[];
}
#endif
namespace gt_portable {
extern graphtap::team::Kernel* const kernels[];
}

namespace graphtap {
namespace {

using std::to_string;

constexpr int64_t kCacheLine = 64, kHugePage = 2 << 20, kMostBytes = int64_t(1) << 46;
constexpr int kMostThreads = 1024;

thread_local char error_message[2048];

// OpenMP's threads do not survive a fork, and the child would wait for them.
std::atomic<bool> is_forked;
const int fork_handler = pthread_atfork(nullptr, nullptr, [] { is_forked = true; });

#ifdef _OPENMP
int default_threads() { return omp_get_max_threads(); }

template <class Member>
void in_parallel(int threads, Member member) {
#pragma omp parallel num_threads(threads)
  member(omp_get_thread_num(), omp_get_num_threads());
}
#else
int default_threads() { return 1; }

template <class Member>
void in_parallel(int, Member member) {
  member(0, 1);
}
#endif

struct InstructionSet {
  const char* name;
  team::Kernel* const* kernels;
};

InstructionSet best_instruction_set() {
#ifdef __x86_64__
  const char* const asked = std::getenv("GRAPHTAP_ISA");
  const auto is_asked = [&](const char* name) { return asked && std::strcmp(asked, name) == 0; };
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && !is_asked("portable")) {
    const bool has_avx512 =
        __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    if (has_avx512 && !is_asked("avx2")) return {"avx512", gt_avx512::kernels};
    return {"avx2", gt_avx2::kernels};
  }
#endif
  return {"portable", gt_portable::kernels};
}

void* allocate(int64_t bytes, int64_t alignment) {
  void* start = nullptr;
  require(bytes >= 0, "the inputs' sizes make another size negative");
  if (bytes > kMostBytes || posix_memalign(&start, alignment, bytes + kCacheLine))
    throw std::bad_alloc();
  return start;
}

int64_t bytes_of(const Shape& shape, int64_t element_bytes) {
  for (const int64_t size : shape) {
    require(size >= 0, "the inputs' sizes make another size negative");
    element_bytes = multiply(element_bytes, size);
  }
  return element_bytes;
}

// A change to any one word changes it. export/bundle/weights.py computes the same.
uint64_t checksum(const uint64_t* words, int64_t count) {
  std::atomic<uint64_t> total = 0;
  const int threads = is_forked || count < kHugePage ? 1 : default_threads();
  in_parallel(threads, [&](int thread, int team_size) {
    uint64_t sum = 0;
    const uint64_t end = count * (thread + 1) / team_size;
    for (uint64_t i = count * thread / team_size; i < end; ++i)
      sum += (words[i] ^ words[i] >> 32) * (2 * i + 1);
    total += sum;
  });
  return total;
}

void* map_weights(const char* path, WeightsFile expected) {
  const auto error = [&](const std::string& cause) {
    return std::runtime_error(std::string(path) + ": " + cause);
  };
  const std::string remedy = ". Use the file that was exported with this library.";
  const int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0) throw error(std::generic_category().message(errno));
  struct stat status = {};
  const bool is_file = fstat(file, &status) == 0 && S_ISREG(status.st_mode);
  const bool is_whole = is_file && status.st_size == expected.bytes;
  void* start = is_whole ? mmap(nullptr, expected.bytes, PROT_READ, MAP_SHARED, file, 0) : nullptr;
  const int code = errno;
  close(file);
  if (!is_file) throw error("this is not a file. Give the path of weights.safetensors.");
  if (!is_whole) {
    throw error("it has " + to_string(status.st_size) + " bytes, and these weights have " +
                to_string(expected.bytes) + remedy);
  }
  if (start == MAP_FAILED) throw error(std::generic_category().message(code));
  if (checksum(static_cast<const uint64_t*>(start), expected.bytes / 8) != expected.checksum) {
    munmap(start, expected.bytes);
    throw error("it is damaged, or has the weights of another export" + remedy);
  }
  return start;
}

}  // namespace

Tensor::Tensor(Shape shape, int64_t element_bytes)
    : shape_(std::move(shape)), memory_(std::make_shared<Memory>()) {
  data_ = memory_->start = allocate(bytes_of(shape_, element_bytes), kCacheLine);
}

Tensor::Tensor(const char* name, const void* data, const int64_t* shape, int rank,
               int64_t element_bytes)
    : shape_(shape, shape + rank), data_(const_cast<void*>(data)) {
  const auto error = [&](const char* cause) {
    return std::runtime_error(name + std::string(cause));
  };
  if (std::any_of(shape, shape + rank, [](int64_t size) { return size < 0; }))
    throw error(" has a negative size");
  const int64_t bytes = bytes_of(shape_, element_bytes);
  if (bytes > kMostBytes) throw error(" has a shape that no memory could hold");
  if (bytes > 0 && !data) throw error(" has no data");
  if (address() % element_bytes) throw error(" is not aligned for its type");
}

void Tensor::require_size(const char* name, int dim, int64_t expected, const char* reason) const {
  if (size(dim) == expected) return;
  throw std::runtime_error(std::string(name) + " has size " + to_string(size(dim)) +
                           " in dimension " + to_string(dim) + ", and must have " +
                           to_string(expected) + reason);
}

Tensor Tensor::nonzero() const {
  const bool* const flags = static_cast<const bool*>(data_);
  const int64_t count = bytes_of(shape_, 1), rank = shape_.size();
  Tensor found({std::count(flags, flags + count, true), rank}, sizeof(int64_t));
  auto* row = static_cast<int64_t*>(found.data_);
  for (int64_t i = 0; i < count; ++i) {
    if (!flags[i]) continue;
    for (int64_t dim = rank - 1, rest = i; dim >= 0; rest /= shape_[dim--])
      row[dim] = rest % shape_[dim];
    row += rank;
  }
  return found;
}

void* Tensor::hand_over(int64_t* shape) noexcept {
  std::copy(shape_.begin(), shape_.end(), shape);
  return std::exchange(memory_->start, nullptr);
}

Model::Model(const char* path, WeightsFile expected)
    : weights_(map_weights(path, expected)),
      file_(expected),
      kernels_(best_instruction_set().kernels) {}

Model::~Model() { munmap(weights_, file_.bytes); }

Call::Call(Model& model) : model_(model) {
  const std::lock_guard<std::mutex> lock(model.mutex_);
  if (model.idle_.empty()) {
    model.idle_.reserve(model.idle_.capacity() + 1);  // so that giving it back cannot fail
    workspace_ = std::make_unique<Workspace>();
  } else {
    workspace_ = std::move(model.idle_.back());
    model.idle_.pop_back();
  }
}

Call::~Call() {
  const std::lock_guard<std::mutex> lock(model_.mutex_);
  model_.idle_.push_back(std::move(workspace_));
}

int64_t Call::arena(int64_t bytes) {
  Workspace& own = *workspace_;
  if (!own.arena || own.arena_bytes < bytes) {
    std::free(std::exchange(own.arena, nullptr));
    // With room to grow, since sizes that vary tend to rise a little on every call.
    const int64_t alignment = bytes >= kHugePage / 4 ? kHugePage : kCacheLine;
    own.arena_bytes = add(bytes, bytes / 8 + alignment) / alignment * alignment;
    own.arena = allocate(own.arena_bytes, alignment);
#ifdef MADV_HUGEPAGE
    if (alignment == kHugePage) madvise(own.arena, own.arena_bytes, MADV_HUGEPAGE);
#endif
  }
  return reinterpret_cast<int64_t>(own.arena);
}

void Call::run(const Launch* launches, size_t count, const int64_t* words) {
  int64_t work = 0;
  for (size_t i = 0; i < count; ++i) work = add(work, words[launches[i].operands.begin()[1]]);
  int threads = 1;
  if (work >= team::kLeastSharedRun && !is_forked && !team::is_paused()) {
    const int asked = model_.threads;
    threads = asked > 0 ? std::min(asked, kMostThreads) : default_threads();
  }
  team::GrainTrials* trials = nullptr;
  if (threads > 1 && work <= team::kLargestTimedRun)
    trials = &workspace_->trials[{launches, __builtin_clzll(work)}];
  team::Run<Launch> run(launches, count, words, trials ? trials->grain() : team::kGrains[0],
                        nullptr);
  const double start = trials ? team::now() : 0;
  run.on(threads, [](int size, auto member) { in_parallel(size, member); });
  if (run.ran_out_of_memory()) throw std::bad_alloc();
  if (run.failed()) throw std::runtime_error(run.failed()->failure);
  if (trials) trials->record((team::now() - start) / work);
}

const char* instruction_set() { return best_instruction_set().name; }

const char* last_error() { return error_message; }

void set_last_error(const char* message) noexcept {
  std::snprintf(error_message, sizeof error_message, "%s", message);
}

}  // namespace graphtap
