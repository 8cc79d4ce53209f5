// Products of floating-point rows and narrow weights, summed in float32.
#pragma once

#include "panels.h"

namespace gt {

void gemm_narrow(const NarrowProduct& p, const Epilogue& epilogue, int thread, int threads);

}  // namespace gt
