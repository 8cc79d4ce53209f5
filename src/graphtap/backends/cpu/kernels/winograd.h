// 3x3 convolution by Winograd's F(4x4, 3x3), at the points 0, 1, -1, 2, -2 and infinity: a quarter
// of the products.
//
// Transformed weights would be four times the size, and reading them would cost more than the
// method saves. So the plain weights are transformed as they are used: down into scratch memory,
// and across in registers.
#pragma once

#include "conv.h"

namespace gt {

// For one group, 3x3 taps, no stride or dilation, and channels that are adjacent and a multiple of
// kStrip.
void winograd_conv(const Conv& conv, const Epilogue& epilogue, int thread, int threads);

}  // namespace gt
