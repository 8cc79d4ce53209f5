// Kernels in which one element of the result gathers many terms in order.
#pragma once

#include "loops.h"

namespace gt {

// out = 0, then out[indices[i]] += terms[i] for each row i. As in eager, an index that is out of
// range adds nothing.
inline void add_rows(float* out, int64_t rows, int64_t width, const float* terms,
                     const int64_t* indices, int64_t count, int64_t skipped, int thread,
                     int threads) {
  const int64_t first = rows * thread / threads, last = rows * (thread + 1) / threads;
  __builtin_memset(out + first * width, 0, (last - first) * width * sizeof(float));
  for (int64_t i = 0; i < count; ++i) {
    if (indices[i] < first || indices[i] >= last || indices[i] == skipped) continue;
    float* row = out + indices[i] * width;
    each_vector<kLanes, false>(0, width, [&](int64_t j, int lanes) GT_LAMBDA {
      write<kLanes>(row + j, 1,
                    read<kLanes>(row + j, 1, lanes) + read<kLanes>(terms + i * width + j, 1, lanes),
                    lanes);
    });
  }
}

template <class T>
void running_sums(T* out, const T* terms, int64_t rows, int64_t length, int thread, int threads) {
  for (int64_t row = rows * thread / threads; row < rows * (thread + 1) / threads; ++row) {
    T sum = 0;
    for (int64_t i = row * length; i < (row + 1) * length; ++i) out[i] = sum += terms[i];
  }
}

// out = x, then out[places[i]] = combine(out[places[i]], values[i]) for each i in order. One thread
// does it all, since places may repeat.
template <class T, class Combine>
void scatter(T* out, const T* x, int64_t size, const int64_t* places, const T* values,
             int64_t count, Combine combine, int thread, int) {
  if (thread != 0) return;
  __builtin_memcpy(out, x, size * sizeof(T));
  for (int64_t i = 0; i < count; ++i) out[places[i]] = combine(out[places[i]], values[i]);
}

}  // namespace gt
