// The one inner loop of matrix products, convolutions and attention: a tile of C = A B held in
// registers.
//
// Elements of A are broadcast one at a time and found through tables of offsets, so A may be
// transposed, strided, or the windows of an image, and is never copied. B is read a vector of
// columns at a time.
#pragma once

#include "work.h"

namespace gt {

constexpr int kTileRows = 6;
constexpr int kTileVectors = kRegisters == 32 ? 4 : 2;
// Packed weights are strips of this many columns, [strip][k][column], on every target.
constexpr int kStrip = 16;

// Walks over the memory that the next block will need, a little at a time, while this block is
// computed. It fetches into L2, since in L1 the next block would push this one out.
class Prefetcher {
 public:
  Prefetcher() = default;
  // `runs` runs of `length` floats, `stride` apart, to be covered in `calls` calls of advance().
  Prefetcher(const float* start, int64_t runs, int64_t length, int64_t stride, int64_t calls)
      : run_(start), length_(length), stride_(stride), left_(runs * ceil_div(length, kChunk)) {
    pace_ = ceil_div(left_, most(calls, 1));
  }

  Prefetcher at(const float* start) const {
    Prefetcher moved = *this;
    moved.run_ = start;
    return moved;
  }

  GT_INLINE void advance() {
    for (int64_t n = least(pace_, left_); n > 0; --n, --left_) {
      GT_UNROLL for (int line = 0; line < kChunk; line += 16)
          __builtin_prefetch(run_ + at_ + line, 0, 2);
      at_ += kChunk;
      if (at_ >= length_) at_ = 0, run_ += stride_;
    }
  }

 private:
  static constexpr int kChunk = 64;
  const float* run_ = nullptr;
  int64_t at_ = 0, length_ = 0, stride_ = 0, left_ = 0, pace_ = 0;
};

// Fewer weights than this are probably in a cache, and fetching them ahead would only cost time.
constexpr int64_t kColdFloats = 48 * 1024;
// The inner loop calls Prefetcher::advance() once in this many steps of k.
constexpr int kPrefetchPeriod = 16;

// Element (row, k) is data[start(row) + offsets[k]].
struct Broadcast {
  const float* data;
  int64_t row_stride;
  const int64_t* row_offsets;  // or null, for row * row_stride
  const int64_t* offsets;
  const float* start(int64_t row) const {
    return data + (row_offsets ? row_offsets[row] : row * row_stride);
  }
};

// Element (k, col) is at(col)[k * step]. Whole vectors are read, even at the last column.
struct Strips {
  const float* data;
  int64_t step, strip_stride;
  const float* at(int64_t col) const { return data + col / kStrip * strip_stride + col % kStrip; }
};

struct Block {
  Broadcast a;
  Strips b;
  float* c;
  int64_t c_stride, depth;
  bool accumulate;
  Prefetcher ahead = {};
};

// C[rows, 0:cols] = A[rows] B, or += it. The depth is at least 1.
void multiply(Block& block, Range rows, int64_t cols);

inline const int64_t* strided_offsets(int64_t* table, int64_t count, int64_t stride,
                                      int64_t first = 0) {
  typedef int64_t Offsets __attribute__((vector_size(32), aligned(8), may_alias));
  int64_t k = 0;
  for (Offsets next = first + Offsets{0, 1, 2, 3} * stride; k + 4 <= count;
       k += 4, next += 4 * stride) {
    *reinterpret_cast<Offsets*>(table + k) = next;
  }
  for (; k < count; ++k) table[k] = first + k * stride;
  return table;
}

}  // namespace gt
