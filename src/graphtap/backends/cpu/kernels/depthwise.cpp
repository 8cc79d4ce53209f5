#include "depthwise.h"

#include "gemm.h"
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

// Walks along one row of outputs for each vector of channels. Each input is loaded once, and added
// to all the sums that are open over it. A row of the padding is loaded as no lanes, and so are its
// weights.
template <int Taps, int Stride>
void convolve_row(const Conv& conv, WeightedSum by_tap, const Position& at, float* out,
                  Range channels) {
  constexpr int kOpen = ceil_div(Taps, Stride);
  const Image in = conv.in;
  const Axis y = conv.window.y, x = conv.window.x;
  const Range ys = y.taps_inside(at.y, in.height);
  const float* rows[Taps];
  GT_UNROLL for (int i = 0; i < Taps; ++i) {
    rows[i] = in.data + at.image * in.batch_stride +
              most(0, least(y.input(at.y, i), in.height - 1)) * in.row_stride;
  }
  for (int64_t c = channels.begin; c < channels.end; c += kLanes) {
    const int lanes = lanes_for(channels.end - c);
    int loaded[Taps];
    Vec weights[Taps][Taps], sums[kOpen] = {};
    const float* weight = by_tap.weights + c - channels.begin;
    GT_UNROLL for (int i = 0; i < Taps; ++i) {
      loaded[i] = i >= ys.begin && i < ys.end ? lanes : 0;
      GT_UNROLL for (int j = 0; j < Taps; ++j, weight += by_tap.tap_stride) weights[i][j] =
          load(weight, loaded[i]);
    }
    int64_t column = -x.padding, offset = column * in.pixel_stride + c;
    for (int64_t pixel = 1 - kOpen; pixel < x.outputs; ++pixel) {
      GT_UNROLL for (int j = 0; j < Stride; ++j, ++column, offset += in.pixel_stride) {
        if (__builtin_expect(static_cast<uint64_t>(column) >= static_cast<uint64_t>(in.width),
                             false))
          continue;
        GT_UNROLL for (int i = 0; i < Taps; ++i) {
          const Vec input = load(rows[i] + offset, loaded[i]);
          GT_UNROLL for (int k = 0; k * Stride + j < Taps; ++k) sums[k] =
              fma(input, weights[i][k * Stride + j], sums[k]);
        }
      }
      if (pixel >= 0) store(out + pixel * in.channels + c, sums[kOpen - 1], lanes);
      GT_UNROLL for (int k = kOpen - 1; k > 0; --k) sums[k] = sums[k - 1];
      sums[0] = Vec{};
    }
  }
}

using RowFunction = void (*)(const Conv&, WeightedSum, const Position&, float*, Range);

RowFunction row_function(const Window& window) {
  constexpr RowFunction kFunctions[3][2] = {
      {convolve_row<3, 1>, convolve_row<3, 2>},
      {convolve_row<5, 1>, convolve_row<5, 2>},
      {convolve_row<7, 1>, nullptr},
  };
  const Axis& x = window.x;
  const bool listed =
      (x.taps == 3 || x.taps == 5 || x.taps == 7) && x.stride <= 2 && x.dilation == 1;
  return listed && window.y.taps == x.taps ? kFunctions[x.taps / 2 - 1][x.stride - 1] : nullptr;
}

// Takes only some of the channels if the window has a row function.
void convolve_part(const Conv& conv, Range rows, Range channels, const Epilogue& epilogue) {
  if (rows.empty() || channels.empty()) return;
  const int64_t stride = round_up(channels.size(), kLanes), taps = conv.window.taps(),
                width = conv.window.x.outputs;
  float* const by_tap = scratch(kWeightSlot, taps * stride);
  copy_transposed(by_tap, stride, conv.weights + channels.begin * taps, taps, channels.size(), taps,
                  true);
  if (rows.begin == 0 && conv.is_padded())
    *conv.bad |= !is_finite(by_tap, stride, taps, channels.size());
  const RowFunction function = row_function(conv.window);
  if (!function)
    return slide(conv.in, conv.window, conv.out, WeightedSum{by_tap, stride}, epilogue, rows);
  Position at(rows.begin, conv.window.y.outputs, 1);
  for (int64_t row = rows.begin; row < rows.end; ++row, at.advance()) {
    function(conv, {by_tap, stride}, at, conv.out + row * width * conv.filters, channels);
    epilogue(conv.out, conv.filters, {row * width, (row + 1) * width}, channels);
  }
}

}  // namespace

void depthwise_conv_rows(const Conv& conv, Range rows, const Epilogue& epilogue) {
  convolve_part(conv, rows, {0, conv.filters}, epilogue);
}

void depthwise_conv(const Conv& conv, const Epilogue& epilogue, int thread, int threads) {
  if (!row_function(conv.window))
    return depthwise_conv_rows(conv, share(conv.rows(), thread, threads), epilogue);
  // As a matrix product shares the input, so that a thread reads what it wrote itself.
  const int64_t inputs = conv.window.y.stride * conv.in.width;
  const Portion own = share_grid(conv.rows(), inputs, conv.filters, thread, threads);
  convolve_part(conv, own.rows, own.cols, epilogue);
}

}  // namespace gt
