// Copies long runs of adjacent elements. Unlike a loop's stores, memcpy does not first read the
// memory that it overwrites.
#pragma once

#include "work.h"

namespace gt {

template <class T>
void copy_runs(T* to, int64_t to_stride, const T* from, int64_t from_stride, int64_t runs,
               int64_t length, int thread, int threads) {
  const Range own = share(runs * length, thread, threads, kLanes);
  for (int64_t at = own.begin, count; at < own.end; at += count) {
    const int64_t run = at / length, start = at % length;
    count = least(length - start, own.end - at);
    __builtin_memcpy(to + run * to_stride + start, from + run * from_stride + start,
                     count * sizeof(T));
  }
}

}  // namespace gt
