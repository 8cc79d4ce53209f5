// Max pooling of channels-last images. The other kinds are apart, so that a model compiles only what it uses.
#pragma once

#include "image.h"

namespace gt {

void max_pool(const Image& in, const Window& window, float* out, const Epilogue& epilogue, int thread, int threads);

}  // namespace gt
