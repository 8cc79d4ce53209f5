// What the gradients of a convolution with one group need beyond convolution itself.
#pragma once

#include "image.h"

namespace gt {

// Packs dense [filter][channel][tap] weights for the convolution that gives the input's gradient:
// channels and filters swap places, and the taps are reversed.
void flip_weights(const float* weights, float* packed, int64_t filters, int64_t channels,
                  int64_t taps, int thread, int threads);

// sums[part][channel][tap][filter] over each of `parts` parts of the pixels. `gradient` is dense
// and channels-last.
void weight_gradient(const Image& in, const Window& window, const float* gradient, int64_t filters,
                     float* sums, int64_t parts, int thread, int threads);

}  // namespace gt
