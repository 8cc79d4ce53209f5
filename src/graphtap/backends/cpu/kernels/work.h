// What the library kernels share: ranges of work, a thread's scratch memory, and the epilogue.
#pragma once

#include "simd.h"

namespace gt {

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  // The piece that starts at `from` and holds at most `count`.
  Range piece(int64_t from, int64_t count) const { return {from, least(from + count, end)}; }
};

// Part `part` of `parts` near-equal parts of [0, size), cut at multiples of `unit`.
inline Range share(int64_t size, int64_t part, int64_t parts, int64_t unit = 1) {
  if (parts == 1) return {0, size};
  const int64_t units = ceil_div(size, unit);
  return {least(size, ceil_div(units * part, parts) * unit),
          least(size, ceil_div(units * (part + 1), parts) * unit)};
}

struct Portion {
  Range rows, cols;
};

// This thread's part of a result whose rows come in `units` of `unit_rows`. Every thread reads all
// the weights of its columns and all the inputs of its rows, which costs as much as `weight_cost`
// more rows and `input_cost` more columns would.
Portion share_grid(int64_t units, int64_t unit_rows, int64_t cols, int thread, int threads,
                   int64_t weight_cost = 16, int64_t input_cost = 64, int64_t unit_cols = 16);

// Calls work(item, thread, threads) so that the threads cover all items: whole ones while there are
// enough to go round, and the rest together.
template <class Work>
GT_INLINE void for_items(int64_t items, int thread, int threads, Work work) {
  const int64_t each = threads == 1 ? items : items / threads, rest = items - each * threads;
  for (int64_t i = 0; i < each + rest; ++i) {
    const bool own = i < each;
    work(own ? thread * each + i : each * threads + i - each, own ? 0 : thread, own ? 1 : threads);
  }
}

// The size of near-equal blocks, a multiple of `unit`, that cover `size` and are about `limit` at
// most.
inline int64_t even_block(int64_t size, int64_t limit, int64_t unit = 1) {
  return size <= limit ? most(size, 1) : round_up(ceil_div(size, ceil_div(size, limit)), unit);
}

// Memory that one thread keeps between kernels. Buffers that are in use together need different
// slots.
enum Slot {
  kPackedSlot,
  kInputSlot,
  kOutputSlot,
  kWeightSlot,
  kRowsSlot,
  kOffsetsSlot,
  kBandSlot,
  kSlots
};

void* scratch_bytes(Slot slot, int64_t bytes);

template <class T = float>
T* scratch(Slot slot, int64_t count) {
  return static_cast<T*>(scratch_bytes(slot, count * sizeof(T)));
}

GT_INLINE void copy(float* to, const float* from, int64_t count) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store(to + i, load(from + i));
  if (i < count) store(to + i, load(from + i, count - i), count - i);
}

GT_INLINE void fill(float* to, float value, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) store(to + i, splat(value), lanes_for(count - i));
}

// Of a matrix with rows `stride` apart. A sum of the elements that overflows counts as not finite
// too.
inline bool is_finite(const float* matrix, int64_t stride, int64_t rows, int64_t cols) {
  Vec total = {};
  for (int64_t col = 0; col < cols; col += kLanes) {
    const int lanes = lanes_for(cols - col);
    for (int64_t row = 0; row < rows; ++row) total += load(matrix + row * stride + col, lanes);
  }
  return !any(total * 0 != 0);
}

// Keeps the compiler from loading v again for each use, which would make loads the bottleneck.
GT_INLINE Vec in_register(Vec v) {
#if GT_AVX512 || GT_AVX2
  asm("" : "+v"(v));
#endif
  return v;
}

// `lanes` floats that lie `stride` apart.
GT_INLINE Vec gather(const float* p, int64_t stride, int lanes) {
  if (stride == 1) return load(p, lanes);
  Vec v = {};
  for (int i = 0; i < lanes; ++i) v[i] = p[i * stride];
  return v;
}

// to[j * to_stride + i] = from[i * from_stride + j] for i < rows and j < cols. Each row of `to` is
// written in whole vectors, zeros after its end, if `padded`.
void copy_transposed(float* to, int64_t to_stride, const float* from, int64_t from_stride,
                     int64_t rows, int64_t cols, bool padded);

struct Matrix {
  const float* data;
  int64_t row_stride, col_stride;
  Matrix from(int64_t row, int64_t col) const {
    return {data + row * row_stride + col * col_stride, row_stride, col_stride};
  }
  Matrix transposed() const { return {data, col_stride, row_stride}; }
};

// Copies a matrix with any strides to one with adjacent columns. `padded` is as for
// copy_transposed.
void copy_matrix(float* to, int64_t to_stride, Matrix from, int64_t rows, int64_t cols,
                 bool padded = false);

// Maps a kernel's raw results to their final values while they are still in the nearest cache. The
// functor is `Vec(Vec value, int64_t row, int64_t col, int lanes)`, and must outlive this. Its type
// is erased so that the kernels themselves are compiled once, however many epilogues a model has.
class Epilogue {
 public:
  Epilogue() = default;
  template <class Functor>
  explicit Epilogue(const Functor& functor) : functor_(&functor), apply_(apply<Functor>) {}

  // For a kernel that works on the part of the result that starts at (row, col).
  Epilogue from(int64_t row, int64_t col) const {
    Epilogue moved = *this;
    moved.row_ += row;
    moved.col_ += col;
    return moved;
  }

  // Also sets `found` if a raw result in the first row is not finite.
  Epilogue watching(bool* found) const {
    Epilogue watchful = *this;
    watchful.not_finite_ = found;
    return watchful;
  }

  void operator()(float* out, int64_t stride, Range rows, Range cols) const {
    if (not_finite_ && rows.begin + row_ == 0 && !rows.empty()) {
      *not_finite_ |= !is_finite(out + cols.begin, stride, 1, cols.size());
    }
    if (!apply_) return;
    apply_(functor_, out - row_ * stride - col_, stride, {rows.begin + row_, rows.end + row_},
           {cols.begin + col_, cols.end + col_});
  }

 private:
  template <class Functor>
  __attribute__((flatten)) static void apply(const void* erased, float* out, int64_t stride,
                                             Range rows, Range cols) {
    const Functor functor = *static_cast<const Functor*>(erased);
    for (int64_t col = cols.begin; col < cols.end; col += kLanes) {
      const int lanes = lanes_for(cols.end - col);
      int64_t row = rows.begin;
      float* p = out + row * stride + col;
      // Two rows at a time share whatever is loaded for the column.
      for (; lanes == kLanes && row + 2 <= rows.end; row += 2, p += 2 * stride) {
        const Vec first = functor(load(p), row, col, kLanes),
                  second = functor(load(p + stride), row + 1, col, kLanes);
        store(p, first);
        store(p + stride, second);
      }
      for (; row < rows.end; ++row, p += stride)
        store(p, functor(load(p, lanes), row, col, lanes), lanes);
    }
  }

  const void* functor_ = nullptr;
  void (*apply_)(const void*, float*, int64_t, Range, Range) = nullptr;
  int64_t row_ = 0, col_ = 0;
  bool* not_finite_ = nullptr;
};

}  // namespace gt
