// The native backend's executor: runs a flat list of instructions over a call's words and objects.
//
// A word is an int64_t: a size, an address, or a double's bits. An operand that names an object
// holds its index, and in its two lowest bits its table. graphtap/compiler/encoder.py writes the
// instructions.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "../src/graphtap/backends/cpu/kernels/team.h"
#include "module.h"

namespace graphtap::executor {

// Operands in order: w is a word, o an object, n a plain number. The first receives the result, if
// there is one.
enum class Op {
  // Fills the table of constants, and again whenever one of those inputs has changed.
  kFold,            // o function, o inputs...
  kPointer,         // w, o
  kMutablePointer,  // w, o
  kSize,            // w, o, n dimension
  kStride,          // w, o, n dimension
  kInt,             // w, o
  kFloat,           // w, o
  kAdd,             // w, w, w
  kMul,             // w, w, w
  kDiv,             // w, w, w: rounds down
  kMax,             // w, w, w
  kArena,           // w, w bytes
  kApart,    // (w address, w bytes, n written)...: falls back if written memory overlaps any other
  kBox,      // o, w
  kList,     // o, o...
  kTuple,    // o, o...
  kItem,     // o, o sequence, n index
  kCall,     // o, o function, o keywords, o arguments...
  kView,     // as kCall, but in the caller's grad mode if that leaves no history
  kConform,  // o tensor, o repair or None to fall back, o dtype, w sizes..., w strides...
  kRecord,   // o name, o: enters it in the dict that the fallback gets after the inputs
  kFree,     // o...
  kKernel,   // w function, w work, (w, w)... whose sums are its arguments
  kReturn,   // o...
};

enum Table { kInputs, kStatics, kConstants, kTemporaries };

struct Instruction {
  Op op;
  std::span<const int32_t> operands;
  bool is_aten = false;  // it calls one of the graph's ops, and not an allocator
};

// Runs kernel instructions, on up to `threads` threads, and says whether all had good data and
// memory. Needs no GIL. A kernel gets a thread for each `grain` of its work. Adds each one's time
// to `seconds`, unless that is null.
bool run_kernels(std::span<const Instruction> kernels, const int64_t* words, int threads,
                 int64_t grain, double* seconds);

// Finds the OpenMP runtime that torch uses. Without one, kernels run on the calling thread.
void connect_thread_pool(void* torch_library);

// The pool's threads do not survive a fork, and the child would wait for them. ATen may have
// started them too.
void watch_forks();

// Takes whether Ctrl-C is to wait from now on, and returns whether it did before. Raises one that
// need wait no more.
PyObject* hold_interrupts(PyObject*, PyObject* flag);

// Frees the arenas that no call is using.
PyObject* release_arenas(PyObject*, PyObject*);

// False for a while after threads have had to wait for a core.
bool threads_are_worthwhile();

using team::now;

// Memory for one call's temporaries, from a pool that all plans share. Needs the GIL.
class Arena {
 public:
  Arena() = default;
  Arena(const Arena&) = delete;
  ~Arena();
  void* reserve(size_t bytes);  // null if there is no memory
  static void release_idle();

 private:
  struct Memory {
    void* start = nullptr;
    size_t bytes = 0;
  };
  static inline std::vector<Memory> idle_;
  Memory memory_;
};

}  // namespace graphtap::executor
