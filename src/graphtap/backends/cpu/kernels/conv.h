// Convolution as a matrix product whose left side is the image's windows, read where they lie.
#pragma once

#include "gemm.h"
#include "image.h"

namespace gt {

// The windows of some output pixels: tap k of pixel p is data[pixel_offsets[p] + tap_offsets[k]].
struct Windows {
  const float* data;
  int64_t channel_stride;
  const int64_t *pixel_offsets, *tap_offsets;
};

Windows windows_of(const Image& image, const Window& window, int64_t channels, Range pixels);

inline Rhs weights_of(const Conv& conv, int64_t group) {
  const int64_t filters = conv.filters / conv.groups, depth = conv.depth();
  return {conv.weights + group * (conv.packed ? round_up(filters, kStrip) : filters) * depth, 1,
          depth, conv.packed};
}

// Calls work(epilogue), and sets conv.bad. A weight that is not finite shows in every raw result of
// its filter, so the weights are read again only if the first pixel's are not finite.
template <class Work>
void checking_weights(const Conv& conv, const Epilogue& epilogue, Work work) {
  bool suspect = false;
  work(epilogue.watching(&suspect));
  if (!suspect || !conv.is_padded()) return;
  const int64_t count = weights_of(conv, conv.groups).data - conv.weights;
  *conv.bad |= !is_finite(conv.weights, 0, 1, count);
}

// Computes these output pixels, for these filters of each group, on this thread.
void convolve(const Conv& conv, Range pixels, Range cols, const Epilogue& epilogue);

void conv_rows(const Conv& conv, Range rows, const Epilogue& epilogue);

void conv(const Conv& conv, const Epilogue& epilogue, int thread, int threads);

}  // namespace gt
