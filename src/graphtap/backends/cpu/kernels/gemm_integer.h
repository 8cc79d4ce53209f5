// Products of 8-bit rows and 8-bit or 4-bit weights, summed in int32.
#pragma once

#include "panels.h"

namespace gt {

// Without scales, C holds exact int32 sums. With them, X has one for each row, and C holds floats.
// Scales are applied to sums, which is eager's result only where that is finite, so this returns
// whether it is.
bool gemm_integer(const NarrowProduct& p, const Epilogue& epilogue, int thread, int threads);

}  // namespace gt
