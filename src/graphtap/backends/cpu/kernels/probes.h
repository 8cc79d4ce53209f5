// Loops that do nothing but multiply, or nothing but read: they measure the limits of the machine.
#pragma once

#include "work.h"

namespace gt {

// Does this thread's share of `flops` floating-point operations, in as many independent chains as
// hide their latency.
inline float multiply_only(float seed, int64_t flops, int threads) {
  constexpr int kChains = kRegisters * 3 / 4;
  Vec sum[kChains], total = {};
  GT_UNROLL for (int i = 0; i < kChains; ++i) sum[i] = splat(seed + i);
  const Vec factor = splat(seed + 0.5f), term = splat(seed + 1);
  for (int64_t n = flops / threads / (2 * kChains * kLanes); n > 0; --n) {
    GT_UNROLL for (int i = 0; i < kChains; ++i) sum[i] = fma(sum[i], factor, term);
  }
  GT_UNROLL for (int i = 0; i < kChains; ++i) total += sum[i];
  return reduce_sum(total);
}

// Reads this thread's share of the data `passes` times, in several streams, which keep more lines
// in flight than one.
inline float read_only(const float* data, int64_t count, int64_t passes, int thread, int threads) {
  constexpr int kStreams = 4;
  const Range own = share(count, thread, threads, kStreams * kLanes);
  const int64_t length = own.size() / kStreams & -kLanes;
  Vec sum[kStreams] = {}, total = {};
  for (; passes > 0; --passes) {
    for (const float *p = data + own.begin, *end = p + length; p < end; p += kLanes) {
      GT_UNROLL for (int i = 0; i < kStreams; ++i) sum[i] += load(p + i * length);
    }
  }
  GT_UNROLL for (int i = 0; i < kStreams; ++i) total += sum[i];
  return reduce_sum(total);
}

}  // namespace gt
