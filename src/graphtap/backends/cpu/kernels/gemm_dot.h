// C = A W^T as dot products, for few rows of A: both are read along k as they lie, so nothing is
// packed.
#pragma once

#include "gemm_tile.h"

namespace gt {

constexpr int kDotRows = kRegisters == 32 ? 4 : 2, kDotCols = 4;
constexpr int64_t kLead = 4096;  // how many floats ahead the weights are fetched

typedef float Four __attribute__((vector_size(4 * kDotCols), aligned(4), may_alias));

struct Dots {
  const float *a, *w;
  float* c;
  int64_t a_stride, w_stride, c_stride, depth;
  bool accumulate;
  Prefetcher ahead = {};
};

template <int Rows>
GT_INLINE void dot_tile(Dots& dots, int64_t row, int64_t col, int cols) {
  const float *a[Rows], *w[kDotCols];
  GT_UNROLL for (int r = 0; r < Rows; ++r) a[r] = dots.a + (row + r) * dots.a_stride;
  GT_UNROLL for (int j = 0; j < kDotCols; ++j) w[j] =
      dots.w + (col + least(j, cols - 1)) * dots.w_stride;
  Vec sum[Rows * kDotCols] = {};
  const auto step = [&](int64_t k, auto... lanes) __attribute__((always_inline)) {
    Vec weights[kDotCols];
    GT_UNROLL for (int j = 0; j < kDotCols; ++j) weights[j] = in_register(load(w[j] + k, lanes...));
    GT_UNROLL for (int r = 0; r < Rows; ++r) {
      const Vec x = in_register(load(a[r] + k, lanes...));
      GT_UNROLL for (int j = 0; j < kDotCols; ++j) sum[r * kDotCols + j] =
          fma(x, weights[j], sum[r * kDotCols + j]);
    }
  };
  const int64_t whole = dots.depth & -kLanes;
  for (int64_t k = 0; k < whole;) {
    dots.ahead.advance();
    const int64_t pause = least(whole, k + 8 * kLanes);
    do step(k);
    while ((k += kLanes) < pause);
  }
  if (whole < dots.depth) step(whole, static_cast<int>(dots.depth - whole));

  constexpr int kGroup = least(Rows * kDotCols, kLanes);
  float results[Rows * kDotCols + kLanes];
  GT_UNROLL for (int i = 0; i < Rows * kDotCols; i += kGroup)
      store(results + i, sum_each<kGroup>(sum + i));
  GT_UNROLL for (int r = 0; r < Rows; ++r) {
    float* c = dots.c + (row + r) * dots.c_stride + col;
    const float* found = results + r * kDotCols;
    if (cols == kDotCols) {
      Four &to = *reinterpret_cast<Four*>(c), four = *reinterpret_cast<const Four*>(found);
      to = dots.accumulate ? to + four : four;
    } else {
      for (int j = 0; j < cols; ++j) c[j] = dots.accumulate ? c[j] + found[j] : found[j];
    }
  }
}

GT_NOINLINE inline void multiply_dots(Dots dots, Range rows, Range cols) {
  const int64_t calls = ceil_div(rows.size(), kDotRows) * ceil_div(dots.depth, 8 * kLanes);
  const int64_t lead = kDotCols * ceil_div(kLead, dots.depth * kDotCols);
  const bool streams = cols.size() * dots.w_stride > kColdFloats;
  const Prefetcher pattern(nullptr, kDotCols, dots.depth, dots.w_stride, calls);
  for (int64_t col = cols.begin; col < cols.end; col += kDotCols) {
    const int width = least(kDotCols, cols.end - col);
    if (streams && col + lead < cols.end)
      dots.ahead = pattern.at(dots.w + (col + lead) * dots.w_stride);
    int64_t row = rows.begin;
    for (; row + kDotRows <= rows.end; row += kDotRows) dot_tile<kDotRows>(dots, row, col, width);
    if (kDotRows > 2 && row + 2 <= rows.end) dot_tile<2>(dots, row, col, width), row += 2;
    if (row < rows.end) dot_tile<1>(dots, row, col, width);
  }
}

}  // namespace gt
