// Live weights times a row, or very few. Each weight is hardly used, so what counts is how fast
// they can be read.
#pragma once

#include "gemm_tile.h"

namespace gt {

// A recurrent net meets the same weights again at once. So products take their columns forwards and
// backwards in turn, and each starts with what the last one left in the nearest cache.
inline bool turn_round() {
  static thread_local bool backwards;
  return backwards = !backwards;
}

// c[j] = a . w[j], for weights that are in a cache and a whole number of vectors of columns.
inline void row_by_columns(float* c, const float* a, const float* w, int64_t stride, int64_t depth,
                           int64_t cols) {
  const bool reversed = turn_round();
  for (int64_t done = 0; done < cols; done += kLanes) {
    const int64_t col = reversed ? cols - kLanes - done : done;
    Vec sums[kLanes] = {};
    for (int64_t k = 0; k < depth; k += kLanes) {
      const int lanes = lanes_for(depth - k);
      const Vec x = load(a + k, lanes);
      const float* weights = w + col * stride + k;
      GT_UNROLL for (int j = 0; j < kLanes; ++j, weights += stride) sums[j] =
          fma(x, load(weights, lanes), sums[j]);
    }
    store(c + col, sum_each(sums));
  }
}

// c += a[k] w[k] for `Count` rows of w, fetching those `lead` floats on.
template <int Count>
void add_rows(float* c, const float* a, const float* w, int64_t stride, int64_t cols,
              int64_t lead) {
  Vec factors[Count];
  GT_UNROLL for (int k = 0; k < Count; ++k) factors[k] = splat(a[k]);
  for (int64_t col = 0; col < cols; col += kLanes) {
    const int lanes = lanes_for(cols - col);
    Vec sum = load(c + col, lanes);
    GT_UNROLL for (int k = 0; k < Count; ++k) {
      prefetch(w + k * stride + col + lead);
      sum = fma(factors[k], load(w + k * stride + col, lanes), sum);
    }
    store(c + col, sum, lanes);
  }
}

// C += A W for so few rows of A that only the speed of memory counts.
inline void rows_by_rows(float* c, int64_t c_stride, Matrix a, Matrix w, int64_t rows,
                         int64_t depth, int64_t cols) {
  constexpr int kCount = 8;
  const int64_t lead = kCount * ceil_div(4096, kCount * cols) * w.row_stride;
  for (int64_t k = 0; k < depth;) {
    const bool whole = k + kCount <= depth;
    for (int64_t row = 0; row < rows; ++row) {
      (whole ? add_rows<kCount> : add_rows<1>)(c + row * c_stride, a.from(row, k).data,
                                               w.from(k, 0).data, w.row_stride, cols, lead);
    }
    k += whole ? kCount : 1;
  }
}

// c = a w for as many columns as make whole groups, which it returns.
inline int64_t row_by_strips(float* c, const float* a, Strips w, int64_t depth, int64_t cols) {
  constexpr int kVectors = 8, kGroup = kVectors * kLanes;
  const int64_t groups = cols / kGroup;
  const bool reversed = groups > 1 && turn_round();
  for (int64_t group = 0; group < groups; ++group) {
    const int64_t col = (reversed ? groups - 1 - group : group) * kGroup;
    const Strips part = {w.at(col), w.step, w.strip_stride};
    Vec sums[kVectors] = {};
    for (int64_t k = 0; k < depth; ++k) {
      GT_UNROLL for (int v = 0; v < kVectors; ++v) sums[v] =
          fma(splat(a[k]), load(part.at(v * kLanes) + k * kStrip), sums[v]);
    }
    GT_UNROLL for (int v = 0; v < kVectors; ++v) store(c + col + v * kLanes, sums[v]);
  }
  return groups * kGroup;
}

}  // namespace gt
