// What a bundle's program.cpp runs on: tensors, mapped weights, memory and threads.
#pragma once

#include <cstdlib>
#include <initializer_list>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "numbers.h"
#include "team.h"

namespace graphtap {

using Shape = std::vector<int64_t>;

// Contiguous. Nothing changes it once it is computed, so copies share its memory.
class Tensor {
 public:
  Tensor() = default;
  Tensor(Shape shape, int64_t element_bytes);
  // The caller's memory. `name` is for errors.
  Tensor(const char* name, const void* data, const int64_t* shape, int rank, int64_t element_bytes);
  static Tensor at(int64_t address, Shape shape) {
    Tensor weight;
    weight.shape_ = std::move(shape), weight.data_ = reinterpret_cast<void*>(address);
    return weight;
  }

  int64_t size(int dim) const { return shape_[dim]; }
  int64_t address() const { return reinterpret_cast<int64_t>(data_); }
  template <class T>
  T item() const {
    return *static_cast<const T*>(data_);
  }

  void require_size(const char* name, int dim, int64_t expected, const char* reason) const;
  // Of bools: a row for each true element, with its indices.
  Tensor nonzero() const;
  // The caller is to free the memory. No other tensor may share it.
  void* hand_over(int64_t* shape) noexcept;

 private:
  struct Memory {
    void* start = nullptr;
    ~Memory() { std::free(start); }
  };
  Shape shape_;
  void* data_ = nullptr;
  std::shared_ptr<Memory> memory_;
};

struct Launch {
  const char* failure;  // what to say if the kernel meets data that it cannot handle
  std::initializer_list<int32_t> operands;
};

// What one call at a time may use.
struct Workspace {
  void* arena = nullptr;
  int64_t arena_bytes = 0;
  // By the first launch of a run, and by the logarithm of its work.
  std::map<std::pair<const Launch*, int>, team::GrainTrials> trials;
  ~Workspace() { std::free(arena); }
};

struct WeightsFile {
  int64_t start;  // of the tensors, after the header
  int64_t bytes;
  uint64_t checksum;
};

class Model {
 public:
  Model(const char* path, WeightsFile expected);
  Model(const Model&) = delete;
  ~Model();

  std::atomic<int> threads = 0;  // for each call; 0 stands for OpenMP's default

 private:
  friend class Call;
  void* weights_;
  WeightsFile file_;
  team::Kernel* const* kernels_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Workspace>> idle_;
};

class Call {
 public:
  explicit Call(Model& model);
  ~Call();

  // These three give addresses.
  int64_t weights(int64_t offset) const {
    return reinterpret_cast<int64_t>(model_.weights_) + model_.file_.start + offset;
  }
  int64_t kernel(int index) const { return reinterpret_cast<int64_t>(model_.kernels_[index]); }
  int64_t arena(int64_t bytes);

  void run(const Launch* launches, size_t count, const int64_t* words);

 private:
  Model& model_;
  std::unique_ptr<Workspace> workspace_;
};

// "avx512", "avx2" or "portable": the best that this processor has, unless GRAPHTAP_ISA lowers it.
const char* instruction_set();

const char* last_error();
void set_last_error(const char* message) noexcept;

// For the functions of the C interface, which return 0 unless they fail.
template <class Work>
int reporting(Work work) noexcept {
  try {
    work();
    return 0;
  } catch (const std::bad_alloc&) {
    set_last_error("there is not enough memory");
  } catch (const std::exception& error) {
    set_last_error(error.what());
  }
  return 1;
}

inline int64_t bits_of(double number) {
  int64_t bits;
  __builtin_memcpy(&bits, &number, sizeof bits);
  return bits;
}

}  // namespace graphtap
