// Compares kernels with plain loops, where there is no torch to compare them with: see `make
// arm64`.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "conv.h"
#include "functions.h"
#include "gemm_integer.h"
#include "gemm_narrow.h"

namespace {

constexpr int kThreads = 3;  // which take turns
int failures = 0;

template <class Expected, class T>
void check(const char* name, const std::vector<T>& found, double tolerance, Expected expected) {
  int wrong = 0;
  for (size_t i = 0; i < found.size(); ++i) {
    const double right = expected(i);
    wrong += !(std::abs(found[i] - right) <= tolerance * std::abs(right));
  }
  std::printf("%-24s%d of %zu wrong\n", name, wrong, found.size());
  failures += wrong > 0;
}

// Sums of these are exact, in whatever order.
std::vector<float> integers(int64_t count, int lowest, int highest) {
  std::vector<float> values(count);
  for (float& value : values) value = lowest + std::rand() % (highest - lowest + 1);
  return values;
}

template <class T>
std::vector<T> stored_as(const std::vector<float>& values) {
  std::vector<T> stored(values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    if constexpr (gt::kSame<T, gt::BFloat16> || gt::kSame<T, gt::Float16>) {
      gt::write<gt::kLanes>(&stored[i], 1, gt::splat(values[i]), 1);
    } else {
      stored[i] = values[i];
    }
  }
  return stored;
}

// The weights are [n, k].
void check_products(int64_t m, int64_t k, int64_t n) {
  constexpr int64_t kGroup = 8;
  const auto x = integers(m * k, -128, 127), w = integers(n * k, -8, 7);
  const auto scales = integers(n * k / kGroup, 1, 3), zeros = integers(n * k / kGroup, -2, 2);
  const auto product = [&](bool is_scaled) {
    return [&, is_scaled](int64_t index) {
      double sum = 0;
      for (int64_t i = 0, at = index % n * k; i < k; ++i, ++at) {
        const float weight = is_scaled ? (w[at] - zeros[at / kGroup]) * scales[at / kGroup] : w[at];
        sum += x[index / n * k + i] * weight;
      }
      return sum;
    };
  };
  const auto run = [&](auto kernel, const auto& rows, const auto& columns, bool is_scaled,
                       auto out) {
    const float one = 1;
    const auto by_group = [&](const std::vector<float>& numbers) {
      return is_scaled ? gt::Matrix{numbers.data(), k / kGroup, 1} : gt::Matrix{};
    };
    const gt::Factor left(rows.data(), 0, k, 1, {&one, 0, 0}, {});
    const gt::Factor right(columns.data(), 0, k, 1, by_group(scales), by_group(zeros));
    const gt::NarrowProduct p = {left, right, false, is_scaled * kGroup, out.data(), 1, m, n, k};
    for (int thread = 0; thread < kThreads; ++thread) kernel(p, {}, thread, kThreads);
    return out;
  };

  std::vector<float> c(m * n);
  for (int thread = 0; thread < kThreads; ++thread)
    gt::gemm({{x.data(), k, 1}, {w.data(), 1, k}, c.data(), m, n, k}, {}, thread, kThreads);
  check("float32", c, 0, product(false));

  const std::vector<float> floats(m * n);
  const auto x8 = stored_as<int8_t>(x), w8 = stored_as<int8_t>(w);
  const auto in_16_bits = [&](auto element) {
    using T = decltype(element);
    return run(gt::gemm_narrow, stored_as<T>(x), stored_as<T>(w), false, floats);
  };
  check("bfloat16", in_16_bits(gt::BFloat16{}), 0, product(false));
  check("float16", in_16_bits(gt::Float16{}), 0, product(false));
  check("scaled weights", run(gt::gemm_narrow, x, w8, true, floats), 0, product(true));
  check("int8", run(gt::gemm_integer, x8, w8, false, std::vector<int32_t>(m * n)), 0,
        product(false));
  check("int8 with scales", run(gt::gemm_integer, x8, w8, true, floats), 0, product(true));
}

void check_convolution() {
  constexpr int64_t kSide = 9, kChannels = 5, kFilters = 19, kTaps = 9;
  const auto x = integers(kSide * kSide * kChannels, -9, 9);
  const auto w = integers(kFilters * kChannels * kTaps, -9, 9);
  std::vector<float> out(kSide * kSide * kFilters);
  const gt::Axis axis = {3, 1, 1, 1, kSide};
  const gt::Image image = {x.data(), 1, kChannels,         kSide,    kSide,
                           0,        1, kSide * kChannels, kChannels};
  bool bad = false;
  for (int thread = 0; thread < kThreads; ++thread)
    gt::conv({image, {axis, axis}, w.data(), false, out.data(), kFilters, 1, &bad}, {}, thread,
             kThreads);
  check("convolution", out, 0, [&](int64_t index) {
    const int64_t filter = index % kFilters, pixel = index / kFilters;
    double sum = 0;
    for (int64_t k = 0; k < kChannels * kTaps; ++k) {
      const int64_t row = pixel / kSide + k / 3 % 3 - 1, col = pixel % kSide + k % 3 - 1;
      if (row < 0 || row >= kSide || col < 0 || col >= kSide) continue;
      sum += x[(row * kSide + col) * kChannels + k / kTaps] * w[filter * kChannels * kTaps + k];
    }
    return sum;
  });
}

void check_function(const char* name, gt::Vec (*ours)(gt::Vec), double (*exact)(double)) {
  const auto input = [](int64_t i) { return 0.013f * (i + 1); };
  std::vector<float> found(1000);
  for (size_t i = 0; i < found.size(); ++i) found[i] = ours(gt::splat(input(i)))[i % gt::kLanes];
  check(name, found, 4e-7, [&](int64_t i) { return exact(input(i)); });
}

}  // namespace

int main() {
  check_products(1, 72, 45);
  check_products(29, 1096, 70);
  check_convolution();
  check_function("exp", gt::exp, std::exp);
  check_function("log", gt::log, std::log);
  check_function("tanh", gt::tanh, std::tanh);
  check_function("erf", gt::erf, std::erf);
  return failures > 0;
}
