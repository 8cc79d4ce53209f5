// Copies between layouts, such as to and from channels-last, in squares that are transposed in
// registers.
#pragma once

#include "work.h"

namespace gt {

// to[batch][col][row] = from[batch][row][col]. `to` is dense, and the columns of `from` are
// adjacent.
inline void transpose_matrices(float* to, const float* from, int64_t batch_stride,
                               int64_t row_stride, int64_t batches, int64_t rows, int64_t cols,
                               int thread, int threads) {
  constexpr int64_t kSide = 64;
  const int64_t down = ceil_div(rows, kSide), across = ceil_div(cols, kSide);
  const Range own = share(batches * down * across, thread, threads);
  for (int64_t block = own.begin; block < own.end; ++block) {
    const int64_t batch = block / (down * across), row = block % down * kSide,
                  col = block / down % across * kSide;
    copy_transposed(to + (batch * cols + col) * rows + row, rows,
                    from + batch * batch_stride + row * row_stride + col, row_stride,
                    least(kSide, rows - row), least(kSide, cols - col), false);
  }
}

}  // namespace gt
