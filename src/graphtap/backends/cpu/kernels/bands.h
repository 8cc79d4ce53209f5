// Runs a chain of image kernels a band of rows at a time, so that the images between them never
// leave a core's cache.
#pragma once

#include "image.h"

namespace gt {

struct Stage {
  void (*compute)(const Conv&, Range rows, const Epilogue&);
  Conv conv;  // without the addresses of the images between stages, which are dense and
              // channels-last
  Epilogue epilogue;
};

constexpr int kMaxStages = 8;

// Each thread computes all that its own rows of the last image need, though a neighbour may need
// some of that too.
void in_bands(const Stage* stages, int count, int thread, int threads);

template <int Count>
void in_bands(const Stage (&stages)[Count], int thread, int threads) {
  static_assert(Count <= kMaxStages);
  in_bands(stages, Count, thread, threads);
}

}  // namespace gt
