// Convolution with one filter for each channel. Its weights are never packed.
#pragma once

#include "image.h"

namespace gt {

void depthwise_conv_rows(const Conv& conv, Range rows, const Epilogue& epilogue);

void depthwise_conv(const Conv& conv, const Epilogue& epilogue, int thread, int threads);

}  // namespace gt
