// Convolution one tap at a time, each a matrix product over the channels. That serves any number of
// groups, three dimensions, and transposed convolution, which is also the gradient of an input.
#pragma once

#include "image.h"

namespace gt {

constexpr int kAxes = 3;  // an image or a signal has sizes of 1 in front

// Its channels are adjacent.
struct Volume {
  const float* data;
  int64_t batch, channels, batch_stride;
  int64_t sizes[kAxes], strides[kAxes];
};

struct Taps {
  Volume in;
  Axis axes[kAxes];
  int64_t filters, groups;

  int64_t count() const { return axes[0].taps * axes[1].taps * axes[2].taps; }
  bool is_depthwise() const { return groups == filters && groups == in.channels; }
};

// `weights` is [tap][group][channel][filter], and `out` is dense and channels-last. If it is
// `transposed`, the axes lead from outputs to inputs: `Axis::input` of an input is an output.
// Returns whether all results are finite: it multiplies the padding, which ATen may skip.
bool convolve_taps(const Taps& taps, bool transposed, const float* weights, float* out, int thread,
                   int threads);

// sums[part][tap][group][channel][filter] over each of `parts` parts of the outputs. `gradient` is
// dense and channels-last.
void tap_gradients(const Taps& taps, const float* gradient, float* sums, int64_t parts, int thread,
                   int threads);

}  // namespace gt
