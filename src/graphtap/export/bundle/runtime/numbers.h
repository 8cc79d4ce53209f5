// Arithmetic on sizes and on Python's numbers. Where a result would be wrong, it throws.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <stdexcept>

namespace graphtap {

inline void require(bool condition, const char* otherwise) {
  if (!condition) throw std::runtime_error(otherwise);
}

constexpr char kOverflow[] = "a size or an integer does not fit in 64 bits";

inline int64_t add(int64_t a, int64_t b) {
  require(!__builtin_add_overflow(a, b, &a), kOverflow);
  return a;
}

inline int64_t multiply(int64_t a, int64_t b) {
  require(!__builtin_mul_overflow(a, b, &a), kOverflow);
  return a;
}

inline int64_t floor_divide(int64_t a, int64_t b) {
  require(b != 0, "an integer is divided by zero");
  if (b == -1) return multiply(a, -1);
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

inline int64_t modulo(int64_t a, int64_t b) { return add(a, -multiply(floor_divide(a, b), b)); }

inline int64_t power(int64_t base, int64_t exponent) {
  require(exponent >= 0, "an integer is raised to a negative power");
  if (exponent == 0) return 1;
  const int64_t root = power(base, exponent / 2);
  return multiply(multiply(root, root), exponent % 2 ? base : 1);
}

inline int64_t slice_length(int64_t size, int64_t start, int64_t end, int64_t step) {
  const auto clamped = [&](int64_t i) {
    return std::clamp<int64_t>(i < 0 ? i + size : i, 0, size);
  };
  return -floor_divide(std::min<int64_t>(clamped(start) - clamped(end), 0), step);
}

inline double divide(double a, double b) {
  require(b != 0, "a number is divided by zero");
  return a / b;
}

inline int64_t to_integer(double whole) {
  require(std::fabs(whole) < 0x1p63, kOverflow);
  return static_cast<int64_t>(whole);
}

}  // namespace graphtap
