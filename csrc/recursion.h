// Keeps graphtap's frames from using up the program's recursion limit, and its hook from using up
// the C stack.
#pragma once

#include <algorithm>
#include <climits>

#include "cpython.h"

namespace graphtap {

// While it lives, this thread may go that many frames deeper.
class Headroom {
 public:
  static constexpr int kForOurCode = 400;

  explicit Headroom(int frames = kForOurCode) : thread_(PyThreadState_Get()) {
    frames_ = std::min<long>(frames, long{INT_MAX} - cpython::frames_left(thread_));
    cpython::frames_left(thread_) += frames_;
  }
  Headroom(const Headroom&) = delete;
  ~Headroom() { cpython::frames_left(thread_) -= frames_; }

 private:
  PyThreadState* thread_;
  int frames_;
};

enum class Stack { kShallow, kDeep, kNearlyFull };

// How much of this thread's C stack is in use.
Stack stack_in_use();

// Sets RecursionError, and returns null.
PyObject* stack_overflow();

}  // namespace graphtap
