// Products of floating-point rows and narrow weights, summed in float32.
#pragma once

#include "panels.h"
#include "patches.h"

namespace gt {

void gemm_narrow(const NarrowProduct& p, const Epilogue& epilogue, int thread, int threads);

// Returns false if a weight that is not finite may have met padding, as for Conv::bad.
bool conv_narrow(NarrowProduct p, const Patches& patches, const Epilogue& epilogue, int thread,
                 int threads);

}  // namespace gt
