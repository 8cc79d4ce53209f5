// Scaled dot-product attention, a block of queries and keys at a time, with a running softmax.
//
// Scores are kept transposed, with the queries along the vectors. Softmax then needs no sums across
// lanes, and keys and values are broadcast from where they lie, whatever their strides.
#pragma once

#include "work.h"

namespace gt {

// [batch][head][row][column]. A stride is 0 where the tensor is broadcast.
struct Heads {
  const float* data;
  int64_t batch_stride, head_stride, row_stride, col_stride;
  Matrix of(int64_t batch, int64_t head) const {
    return {data + batch * batch_stride + head * head_stride, row_stride, col_stride};
  }
};

struct Attention {
  Heads q, k, v, mask;  // the mask is added to the scores; its data is null if there is none
  Heads out,
      lse;  // the result, with adjacent columns, and the scores' logsumexp, whose data may be null
  int64_t batches, heads, kv_heads, queries, keys, size;
  float scale;
  bool causal;
};

// These return whether the results, or the gradients of the queries and keys, are finite, and so is
// what causality hides.
bool attend(const Attention& a, int thread, int threads);

// The gradient of the result, and those that follow from it, which have adjacent columns.
struct AttentionGradients {
  Heads out, q, k, v;
};

// Reads the result and the logsumexp.
bool attend_backward(const Attention& a, const AttentionGradients& gradients, int thread,
                     int threads);

}  // namespace gt
