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

// Three rows of the input, in one vector of channels. A row outside the image is zeros with no step.
struct ThreeRows {
  const float* data[3];
  int64_t step[3];
};

// One row of outputs for one vector of channels. Weights and the last columns of the input stay in registers.
template <int Stride, class... Partial>
GT_INLINE void slide_3x3(ThreeRows rows, int64_t c, const Image& in, const Axis& x, WeightedSum taps, float* out,
                         Partial... lanes) {
  Vec weights[3][3], seen[3][3];
  GT_UNROLL for (int tap = 0; tap < 9; ++tap) weights[tap % 3][tap / 3] =
      load(taps.weights + tap * taps.tap_stride + c);
  int64_t column = -x.padding;
  const uint64_t width = in.width;
  GT_UNROLL for (int i = 0; i < 3; ++i) rows.data[i] += c + column * rows.step[i];
  const auto next_column = [&](Vec* to) __attribute__((always_inline)) {
    const bool inside = __builtin_expect(static_cast<uint64_t>(column++) < width, true);
    GT_UNROLL for (int i = 0; i < 3; ++i) to[i] = inside ? load(rows.data[i], lanes...) : Vec{};
    GT_UNROLL for (int i = 0; i < 3; ++i) rows.data[i] += rows.step[i];
  };
  GT_UNROLL for (int j = Stride; j < 3; ++j) next_column(seen[j]);
  const int64_t channels = in.channels;
  out += c;
  for (int64_t left = x.outputs; left > 0; --left, out += channels) {
    Vec sums[3];
    GT_UNROLL for (int j = 0; j < 3; ++j) {
      if (j + Stride < 3) {
        GT_UNROLL for (int i = 0; i < 3; ++i) seen[j][i] = seen[(j + Stride) % 3][i];
      } else {
        next_column(seen[j]);
      }
      sums[j] = fma(seen[j][2], weights[j][2], fma(seen[j][1], weights[j][1], seen[j][0] * weights[j][0]));
    }
    store(out, sums[0] + sums[1] + sums[2], lanes...);
  }
}

template <int Stride>
GT_NOINLINE void depthwise_3x3(const Image& in, const Window& window, WeightedSum taps, float* out,
                               const Epilogue& epilogue, Range rows) {
  float* const zeros = scratch(kInputSlot, in.channels);
  fill(zeros, 0, in.channels);
  Position at(rows.begin, window.y.outputs, 1);
  for (int64_t row = rows.begin; row < rows.end; ++row, at.advance()) {
    ThreeRows three;
    for (int i = 0; i < 3; ++i) {
      const int64_t y = window.y.input(at.y, i);
      const bool inside = y >= 0 && y < in.height;
      three.data[i] = inside ? in.data + at.image * in.batch_stride + y * in.row_stride : zeros;
      three.step[i] = inside ? in.pixel_stride : 0;
    }
    const Range pixels = {row * window.x.outputs, (row + 1) * window.x.outputs};
    float* const to = out + pixels.begin * in.channels;
    int64_t c = 0;
    for (; c + kLanes <= in.channels; c += kLanes) slide_3x3<Stride>(three, c, in, window.x, taps, to);
    if (c < in.channels) slide_3x3<Stride>(three, c, in, window.x, taps, to, static_cast<int>(in.channels - c));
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
  const Axis& x = window.x;
  if (window.y.taps != 3 || x.taps != 3 || x.dilation != 1 || x.stride > 2) {
    return slide(in, window, out, sum, epilogue, thread, threads);
  }
  const Range rows = share(in.batch * window.y.outputs, thread, threads);
  (x.stride == 1 ? depthwise_3x3<1> : depthwise_3x3<2>)(in, window, sum, out, epilogue, rows);
}

}  // namespace gt
