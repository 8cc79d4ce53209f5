// Sorts each row, or finds its first few elements. A NaN counts as the largest, and equal elements
// keep their order.
#pragma once

#include <algorithm>

#include "work.h"

namespace gt {

template <class T>
struct Placed {
  T value;
  int64_t place;
};

template <bool kDescending, class T>
bool comes_before(const Placed<T>& a, const Placed<T>& b) {
  const auto is_less = [](T x, T y) { return x < y || (x == x && y != y); };
  if (is_less(a.value, b.value)) return !kDescending;
  if (is_less(b.value, a.value)) return kDescending;
  return a.place < b.place;
}

// Each row of the results has `kept` elements.
template <bool kDescending, class T>
void sort_rows(T* values, int64_t* places, const T* x, int64_t rows, int64_t length, int64_t kept,
               int thread, int threads) {
  const auto order = [](const Placed<T>& a, const Placed<T>& b) {
    return comes_before<kDescending>(a, b);
  };
  Placed<T>* const items = scratch<Placed<T>>(kInputSlot, length);
  const Range own = share(rows, thread, threads);
  for (int64_t row = own.begin; row < own.end; ++row) {
    for (int64_t i = 0; i < length; ++i) items[i] = {x[row * length + i], i};
    if (kept < length) std::nth_element(items, items + kept, items + length, order);
    std::sort(items, items + kept, order);
    for (int64_t i = 0; i < kept; ++i) {
      values[row * kept + i] = items[i].value;
      places[row * kept + i] = items[i].place;
    }
  }
}

}  // namespace gt
