// Max pooling of channels-last images. The other kinds are apart, so that a model compiles only
// what it uses.
#pragma once

#include "image.h"

namespace gt {

void max_pool_rows(const Conv& pool, Range rows, const Epilogue& epilogue);

void max_pool(const Conv& pool, const Epilogue& epilogue, int thread, int threads);

}  // namespace gt
