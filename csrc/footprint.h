// The memory that guards and plans read when they look at an object.
//
// Between two calls a model streams all its weights through the caches, so each of those reads
// misses, and most must wait for the one before. The addresses seldom change from call to call, so
// they are noted once and then fetched side by side. They are only ever prefetched, which does no
// harm if they are stale or wrong.
#pragma once

#include <algorithm>
#include <vector>

#include "executor_torch.h"

namespace graphtap {

class Footprint {
 public:
  void add(PyObject* object) {
    // The pointer to its __dict__ may lie before it.
    add_bytes(reinterpret_cast<uintptr_t>(object) - kBeforeObject, kBeforeObject + kObject);
    if (PyDict_Check(object)) {
      const auto* dict = reinterpret_cast<PyDictObject*>(object);
      const void* table = dict->ma_values ? static_cast<void*>(dict->ma_values) : dict->ma_keys;
      if (dict->ma_used) add_bytes(table, std::min<size_t>(kLine + 16 * dict->ma_used, kLargest));
    } else if (PyList_Check(object)) {
      add_bytes(reinterpret_cast<PyListObject*>(object)->ob_item, 1);
    } else if (const auto handle = executor::torch.handle_if_connected(object)) {
      add_tensor(*static_cast<void***>(handle));
    }
  }

  void add_bytes(const void* start, size_t count) {
    if (start) add_bytes(reinterpret_cast<uintptr_t>(start), count);
  }

  size_t size() const { return lines_.size(); }

  void prefetch(size_t begin, size_t end) const {
    for (size_t i = begin; i < std::min(end, size()); ++i) {
      __builtin_prefetch(reinterpret_cast<void*>(lines_[i]));
      asm volatile("");  // or GCC takes the loop to do nothing
    }
  }

 private:
  static constexpr size_t kLine = 64, kBeforeObject = 24, kObject = 32, kLargest = 512;
  static constexpr size_t kRecent = 24;  // lines, among which none is noted twice
  // A TensorImpl, and those of its words that point to its storage, its autograd state and its
  // version counter.
  static constexpr size_t kTensor = 184, kFirstPointer = 2, kLastPointer = 5, kPointee = 32;

  void add_tensor(void** implementation) {
    if (!implementation) return;
    add_bytes(implementation, kTensor);
    for (size_t word = kFirstPointer; word <= kLastPointer; ++word)
      add_bytes(implementation[word], kPointee);
  }

  void add_bytes(uintptr_t start, size_t count) {
    for (uintptr_t line = start & ~(kLine - 1); line < start + count; line += kLine) {
      const auto recent = lines_.end() - std::min(size(), kRecent);
      if (std::find(recent, lines_.end(), line) == lines_.end()) lines_.push_back(line);
    }
  }

  std::vector<uintptr_t> lines_;
};

}  // namespace graphtap
