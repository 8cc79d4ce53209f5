// Convolution with one filter for each channel.
#pragma once

#include "image.h"

namespace gt {

// Weights are dense [channel][y][x].
void depthwise_conv(const Image& in, const Window& window, const float* weights, float* out, const Epilogue& epilogue,
                    int thread, int threads);

}  // namespace gt
