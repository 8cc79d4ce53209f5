// Max pooling that also gives the places of its results, and its gradient.
#pragma once

#include "image.h"

namespace gt {

// `indices` is laid out like `out`.
void max_pool_with_indices(const Image& in, const Window& window, float* out, int64_t* indices,
                           int thread, int threads);

// Adds each gradient to the input that its index names. All three are dense and channels-last, with
// images of `pooled`, `pooled` and `pixels` pixels.
void max_pool_gradient(const float* gradient, const int64_t* indices, float* out, int64_t batch,
                       int64_t channels, int64_t pooled, int64_t pixels, int thread, int threads);

}  // namespace gt
