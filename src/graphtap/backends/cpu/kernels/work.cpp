#include "work.h"

#include <stdlib.h>

#include <new>

namespace gt {
namespace {

struct Scratch {
  void* data[kSlots] = {};
  int64_t bytes[kSlots] = {};
  ~Scratch() {
    for (void* buffer : data) free(buffer);
  }
};

}  // namespace

Portion share_grid(int64_t units, int64_t unit_rows, int64_t cols, int thread, int threads,
                   int64_t weight_cost, int64_t input_cost, int64_t unit_cols) {
  if (threads == 1) return {{0, units}, {0, cols}};
  int across = 1;
  double best = kInfinity;
  for (int n = 1; n <= threads; ++n) {
    if (threads % n) continue;
    const double cost =
        static_cast<double>(ceil_div(units, threads / n) * unit_rows + weight_cost) *
        (ceil_div(ceil_div(cols, unit_cols), n) * unit_cols + input_cost);
    if (cost < best) best = cost, across = n;
  }
  return {share(units, thread / across, threads / across),
          share(cols, thread % across, across, unit_cols)};
}

void* scratch_bytes(Slot slot, int64_t bytes) {
  static thread_local Scratch own;
  if (bytes > own.bytes[slot]) {
    free(own.data[slot]);
    own.data[slot] = aligned_alloc(4096, round_up(bytes, 4096));
    own.bytes[slot] = own.data[slot] ? round_up(bytes, 4096) : 0;
    if (!own.data[slot]) throw std::bad_alloc();  // the executor then leaves the call to ATen
  }
  return own.data[slot];
}

void copy_transposed(float* to, int64_t to_stride, const float* from, int64_t from_stride,
                     int64_t rows, int64_t cols, bool padded) {
  for (int64_t i = 0; i < rows; i += kLanes) {
    const int height = lanes_for(rows - i);
    for (int64_t j = 0; j < cols; j += kLanes) {
      const int width = lanes_for(cols - j);
      const float* source = from + i * from_stride + j;
      float* target = to + j * to_stride + i;
      Vec v[kLanes];
      if (height == kLanes && width == kLanes) {
        GT_UNROLL for (int r = 0; r < kLanes; ++r, source += from_stride) v[r] = load(source);
        transpose(v);
        GT_UNROLL for (int r = 0; r < kLanes; ++r, target += to_stride) store(target, v[r]);
      } else {
        GT_UNROLL for (int r = 0; r < kLanes; ++r) v[r] =
            r < height ? load(source + r * from_stride, width) : Vec{};
        transpose(v);
        GT_UNROLL for (int r = 0; r < kLanes; ++r) {
          if (r < width) store(target + r * to_stride, v[r], padded ? kLanes : height);
        }
      }
    }
  }
}

void copy_matrix(float* to, int64_t to_stride, Matrix from, int64_t rows, int64_t cols,
                 bool padded) {
  if (from.row_stride == 1 && from.col_stride != 1) {
    return copy_transposed(to, to_stride, from.data, from.col_stride, cols, rows, padded);
  }
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t col = 0; col < cols; col += kLanes) {
      const int lanes = lanes_for(cols - col);
      store(to + row * to_stride + col, gather(from.from(row, col).data, from.col_stride, lanes),
            padded ? kLanes : lanes);
    }
  }
}

}  // namespace gt
