// What the kernels for attention share: the steps of its softmax, and the way to its results.
#pragma once

#include "attention.h"

namespace gt {

GT_INLINE float* writable(const Matrix& m, int64_t row) {
  return const_cast<float*>(m.from(row, 0).data);
}

// exp(x) for x that is not much above 0. As in ATen, results too small to be normal become 0.
GT_INLINE Vec weight_of(Vec x) {
  const Vec rounder = splat(12582912 + 127), power = x * 1.44269504f;
  const Vec shifted = power + rounder, f = power - (shifted - rounder);
  Vec p = fma(splat(1.32647272e-3f), f, splat(9.67151281e-3f));
  p = fma(p, f, splat(5.55073374e-2f));
  p = fma(p, f, splat(2.40222421e-1f));
  p = fma(p, f, splat(6.93146978e-1f));
  p = fma(p, f, splat(1));
  return power < -126 ? Vec{} : p * (Vec)((IVec)shifted << 23);
}

// As in eager, a row whose every key is masked gives zeros, and a logsumexp of 0.
GT_INLINE Vec peak_or_zero(Vec peak) { return peak == -kInfinity ? Vec{} : peak; }
GT_INLINE Vec total_or_one(Vec total) { return total == 0 ? splat(1) : total; }

}  // namespace gt
