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
  return {conv.weights + group * (conv.packed ? round_up(filters, kStrip) : filters) * depth, 1, depth, conv.packed};
}

// Computes these output pixels, for these filters of each group, on this thread.
void convolve(const Conv& conv, Range pixels, Range cols, const Epilogue& epilogue);

void conv_rows(const Conv& conv, Range rows, const Epilogue& epilogue);

void conv(const Conv& conv, const Epilogue& epilogue, int thread, int threads);

}  // namespace gt
