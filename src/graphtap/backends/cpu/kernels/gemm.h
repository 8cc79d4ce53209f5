// Matrix products: how they are cut between threads, and into blocks that fit the caches.
#pragma once

#include "gemm_tile.h"

namespace gt {

// Element (row, k) is data[row * row_stride + k * k_stride]; a table, where given, replaces its
// product.
struct Lhs {
  const float* data;
  int64_t row_stride, k_stride;
  const int64_t *row_offsets = nullptr, *k_offsets = nullptr;
};

// Element (k, col) is data[k * k_stride + col * col_stride], unless it is packed in strips, padded
// with zeros.
struct Rhs {
  const float* data;
  int64_t k_stride, col_stride;
  bool packed = false;
};

// Whatever decides the order of a sum depends on the size of the whole, never on that of one
// thread's part. So results are the same, bit for bit, on any number of threads.
struct Product {
  Lhs a;
  Rhs b;
  float* c;
  int64_t c_stride, rows, cols, depth;
  bool accumulate = false;
};

// Fetches B[ks, cols] in that many calls.
Prefetcher prefetcher(const Product& p, Range ks, Range cols, int64_t calls);

// B[ks, cols] as the tiles read it: where it lies, or copied to scratch memory.
Strips strips_of(const Product& p, bool in_place, Range ks, Range cols);

// Computes C[rows, cols] on this thread. With packed weights, cols.begin is a multiple of kStrip.
void compute(const Product& p, Range rows, Range cols, const Epilogue& epilogue);

// C[batch] = A[batch] B[batch], with C dense.
struct Gemm {
  Lhs a;
  Rhs b;
  float* c;
  int64_t m, n, k;
  int64_t batches = 1, a_batch_stride = 0, b_batch_stride = 0;
};

void gemm(const Gemm& g, const Epilogue& epilogue, int thread, int threads);

}  // namespace gt
