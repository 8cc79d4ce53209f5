#include "depthwise.h"

#include "slide.h"

namespace gt {
namespace {

struct WeightedSum {
  using State = Vec;
  static constexpr int kPixels = 4;
  const float* weights;  // [tap][channel], in whole vectors
  int64_t tap_stride;

  Vec start(const Run&) const { return Vec{}; }
  Vec term(const Tap& tap, int64_t c) const { return load(weights + tap.index * tap_stride + c); }
  void add(Vec& sum, Vec x, Vec weight) const { sum = fma(x, weight, sum); }
  Vec result(Vec sum, const Run&, int, int64_t) const { return sum; }
};

constexpr int kPixels = 7;                     // with as many weights and one input, they fit any target's registers
constexpr int64_t kCachedFloats = 128 * 1024;  // an image that stays in the L2 cache

// Adjacent outputs of one row, and the inputs under them.
struct Patch {
  const float *corner, *weights;  // at the first of the window's rows that is inside the image
  float* out;
  int64_t rows, row_stride, pixel_stride, tap_stride, channels;
  uint32_t inside;  // a bit for each column
  int pixels;
  int lead;  // how many outputs ahead memory is fetched
};

// Loads each input once for all the outputs that it is under.
template <int Taps, int Stride>
GT_NOINLINE void convolve_patch(const Patch& __restrict patch) {
  for (int64_t c = 0; c < patch.channels; c += kLanes) {
    const int lanes = lanes_for(patch.channels - c);
    const float* weight = patch.weights + c;
    Vec sums[kPixels] = {};
    for (int64_t row = 0; row < patch.rows; ++row) {
      Vec weights[Taps];
      GT_UNROLL for (int j = 0; j < Taps; ++j, weight += patch.tap_stride) weights[j] = in_register(load(weight));
      const float* from = patch.corner + row * patch.row_stride + c;
      GT_UNROLL for (int column = 0; column < (kPixels - 1) * Stride + Taps; ++column, from += patch.pixel_stride) {
        if (__builtin_expect(!(patch.inside >> column & 1), false)) continue;
        const Vec x = load(from, lanes);
        if (row >= patch.rows - Stride) prefetch(from + patch.lead * Stride * patch.pixel_stride);
        GT_UNROLL for (int p = 0; p < kPixels; ++p) {
          const int tap = column - p * Stride;
          if (tap >= 0 && tap < Taps) sums[p] = fma(x, weights[tap], sums[p]);
        }
      }
    }
    float* to = patch.out + c;
    GT_UNROLL for (int p = 0; p < kPixels; ++p, to += patch.channels) {
      prefetch(to + patch.lead * patch.channels);
      if (p < patch.pixels) store(to, sums[p], lanes);
    }
  }
}

using PatchFunction = void (*)(const Patch&);

PatchFunction patch_function(const Axis& x) {
  constexpr PatchFunction kFunctions[3][2] = {
      {convolve_patch<3, 1>, convolve_patch<3, 2>},
      {convolve_patch<5, 1>, convolve_patch<5, 2>},
      {convolve_patch<7, 1>, nullptr},
  };
  const bool listed = (x.taps == 3 || x.taps == 5 || x.taps == 7) && x.stride <= 2 && x.dilation == 1;
  return listed ? kFunctions[x.taps / 2 - 1][x.stride - 1] : nullptr;
}

uint32_t bits_below(int64_t count) { return (1u << most(0, least(count, 31))) - 1; }

void convolve_rows(PatchFunction function, const Image& in, const Window& window, WeightedSum taps, float* out,
                   const Epilogue& epilogue, Range rows) {
  const Axis &y = window.y, &x = window.x;
  const int lead = in.batch * in.height * in.width * in.channels > kCachedFloats ? 2 * kPixels : 0;
  Position at(rows.begin, y.outputs, 1);
  for (int64_t row = rows.begin; row < rows.end; ++row, at.advance()) {
    const Range ys = y.taps_inside(at.y, in.height), pixels = {row * x.outputs, (row + 1) * x.outputs};
    const float* const inputs = in.data + at.image * in.batch_stride + y.input(at.y, ys.begin) * in.row_stride;
    for (int64_t first = 0; first < x.outputs; first += kPixels) {
      const int64_t column = x.input(first), count = least(kPixels, x.outputs - first);
      function({inputs + column * in.pixel_stride, taps.weights + ys.begin * x.taps * taps.tap_stride,
                out + (pixels.begin + first) * in.channels, ys.size(), y.dilation * in.row_stride, in.pixel_stride,
                taps.tap_stride, in.channels, bits_below(in.width - column) & ~bits_below(-column),
                static_cast<int>(count), lead});
    }
    epilogue(out, in.channels, pixels, {0, in.channels});
  }
}

}  // namespace

void depthwise_conv(const Image& in, const Window& window, const float* weights, float* out, const Epilogue& epilogue,
                    int thread, int threads) {
  const int64_t stride = round_up(in.channels, kLanes), taps = window.taps();
  float* const by_tap = scratch(kWeightSlot, taps * stride);
  copy_transposed(by_tap, stride, weights, taps, in.channels, taps, true);
  const WeightedSum sum = {by_tap, stride};
  const PatchFunction function = patch_function(window.x);
  if (!function) return slide(in, window, out, sum, epilogue, thread, threads);
  convolve_rows(function, in, window, sum, out, epilogue, share(in.batch * window.y.outputs, thread, threads));
}

}  // namespace gt
