// Dropout's noise from torch's Mersenne Twister, a block of numbers at a time. ATen takes them one
// by one. See runtime/noise.py.
#include <algorithm>
#include <cstdint>
#include <cstring>

#include "module.h"

// So that it is compiled for the instruction set of its caller.
#define INLINE [[gnu::always_inline]] inline

namespace graphtap {
namespace {

constexpr int kWords = 624, kShift = 397;
constexpr uint32_t kOne = 0x3f800000;  // the bits of 1.0f

// How a generator's `get_state()` begins.
struct State {
  uint64_t seed;
  int32_t left;  // one more than the words that have not been used
  int32_t is_seeded;
  uint64_t next;
  uint64_t words[kWords];
};

constexpr int kLanes = 8;
typedef uint32_t Words __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

INLINE Words& at(uint32_t* words, int index) { return *reinterpret_cast<Words*>(words + index); }

// Replaces the first kWords with the next. It needs room for twice as many.
INLINE void twist(uint32_t* words) {
  for (int i = 0; i < kWords; i += kLanes) {
    const Words mixed = (at(words, i) & 0x80000000) | (at(words, i + 1) & 0x7fffffff);
    at(words, i + kWords) = at(words, i + kShift) ^ (mixed >> 1) ^ (-(mixed & 1) & 0x9908b0df);
  }
  std::memcpy(words, words + kWords, kWords * sizeof(uint32_t));
}

INLINE void temper(uint32_t* words, uint32_t* numbers) {
  for (int i = 0; i < kWords; i += kLanes) {
    Words y = at(words, i);
    y ^= y >> 11;
    y ^= (y << 7) & 0x9d2c5680;
    y ^= (y << 15) & 0xefc60000;
    at(numbers, i) = y ^ (y >> 18);
  }
}

// Each element takes two numbers, and is 1 if their last 53 bits are below the threshold.
INLINE void compare(uint32_t* numbers, int count, uint64_t threshold, uint32_t* floats) {
  typedef uint64_t Pairs __attribute__((vector_size(sizeof(Words))));
  typedef uint32_t Floats __attribute__((vector_size(sizeof(Words) / 2), aligned(4), may_alias));
  for (int i = 0; i < count; i += kLanes / 2) {
    const Pairs pairs = reinterpret_cast<Pairs>(at(numbers, 2 * i));
    const Pairs is_below = (((pairs & 0x1fffff) << 32 | pairs >> 32) - threshold) >> 63;
    *reinterpret_cast<Floats*>(floats + i) = -__builtin_convertvector(is_below, Floats) & kOne;
  }
}

struct Noise {
  char* out;
  int64_t count;
  int element_size;  // of a float, or of a bfloat16
  uint64_t threshold;
};

INLINE void fill(State& state, Noise noise) {
  uint32_t words[2 * kWords], storage[1 + kWords + kLanes] = {}, floats[kWords / 2 + kLanes];
  uint32_t* const numbers = storage + 1;  // an odd one from the block before goes in front
  std::copy_n(state.words, kWords, words);
  temper(words, numbers);
  int next = kWords + 1 - state.left;
  while (noise.count > 0) {
    if (next >= kWords - 1) {
      numbers[-1] = numbers[kWords - 1];
      next -= kWords;
      twist(words);
      temper(words, numbers);
    }
    const int run = std::min<int64_t>(noise.count, (kWords - next) / 2);
    compare(numbers + next, run, noise.threshold, floats);
    if (noise.element_size == sizeof(float)) {
      std::memcpy(noise.out, floats, run * sizeof(float));
    } else {
      for (int i = 0; i < run; ++i) reinterpret_cast<uint16_t*>(noise.out)[i] = floats[i] >> 16;
    }
    next += 2 * run, noise.count -= run, noise.out += run * noise.element_size;
  }
  std::copy_n(words, kWords, state.words);
  state.next = next, state.left = kWords + 1 - next;
}

#if defined(__x86_64__)
[[gnu::target("avx2")]] void fill_with_avx2(State& state, Noise noise) { fill(state, noise); }
#endif

void fill_at_best(State& state, Noise noise) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2")) return fill_with_avx2(state, noise);
#endif
  fill(state, noise);
}

PyObject* draw_noise(PyObject*, PyObject* args) {
  unsigned long long state_address, out, threshold;
  long long count;
  int element_size;
  if (!PyArg_ParseTuple(args, "KKLiK", &state_address, &out, &count, &element_size, &threshold))
    return nullptr;
  State& state = *reinterpret_cast<State*>(state_address);
  const bool is_usual =
      state.left == 1 || (state.left > 1 && state.next + state.left == kWords + 1);
  if (!is_usual) Py_RETURN_FALSE;
  PyThreadState* const thread = PyEval_SaveThread();
  fill_at_best(state, {reinterpret_cast<char*>(out), count, element_size, threshold});
  PyEval_RestoreThread(thread);
  Py_RETURN_TRUE;
}

}  // namespace

int add_noise(PyObject* module) {
  static PyMethodDef functions[] = {{"draw_noise", draw_noise, METH_VARARGS, nullptr}, {}};
  return PyModule_AddFunctions(module, functions);
}

}  // namespace graphtap
