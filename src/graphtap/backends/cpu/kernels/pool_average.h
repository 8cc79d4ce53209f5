// Average pooling of channels-last images.
#pragma once

#include "image.h"

namespace gt {

// A divisor of 0 stands for the number of taps.
void avg_pool(const Image& in, const Window& window, bool count_padding, int64_t divisor,
              float* out, const Epilogue& epilogue, int thread, int threads);

}  // namespace gt
