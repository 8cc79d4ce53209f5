// Binary search in rows of boundaries.
#pragma once

#include "work.h"

namespace gt {

// out[i] is where values[i] belongs in row i / per_row of the boundaries: before those that equal
// it, or after them if `right`. The probes and comparisons are ATen's, so the results are eager's
// even for a row that is out of order or holds a NaN.
template <bool right, class Index, class T>
void search_sorted(Index* out, const T* boundaries, int64_t length, const T* values, int64_t count,
                   int64_t per_row, int thread, int threads) {
  const Range own = share(count, thread, threads);
  for (int64_t i = own.begin; i < own.end;) {
    const int64_t row = i / per_row, row_end = least(own.end, (row + 1) * per_row);
    const T* sorted = boundaries + row * length;
    for (; i < row_end; ++i) {
      const T value = values[i];
      int64_t low = 0, high = length;
      while (low < high) {
        const int64_t middle = low + ((high - low) >> 1);
        const bool is_before = right ? sorted[middle] > value : sorted[middle] >= value;
        high = is_before ? middle : high;
        low = is_before ? low : middle + 1;
      }
      out[i] = static_cast<Index>(low);
    }
  }
}

}  // namespace gt
