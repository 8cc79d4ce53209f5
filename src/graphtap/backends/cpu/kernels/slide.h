// Reduces each window of a channels-last image, channel by channel: the loop under depthwise
// convolution and pooling.
#pragma once

#include "image.h"

namespace gt {

struct Tap {
  int64_t offset;  // from the window's corner, in the input
  int64_t index;   // among the window's taps
};

// Output pixels of one row whose windows have the same taps inside the image.
struct Run {
  const float* corner;
  float* out;
  int64_t step, channels, pixel, y, x;
  const Tap *first, *last;
};

template <int Pixels, class Reducer, class... Partial>
GT_INLINE void reduce_vector(const Reducer& reducer, const Run& run, int64_t c, Partial... lanes) {
  typename Reducer::State state[Pixels];
  GT_UNROLL for (int p = 0; p < Pixels; ++p) state[p] = reducer.start(run);
  for (const Tap* tap = run.first; tap != run.last; ++tap) {
    const auto term = reducer.term(*tap, c);
    const float* from = run.corner + tap->offset + c;
    GT_UNROLL for (int p = 0; p < Pixels; ++p)
        reducer.add(state[p], load(from + p * run.step, lanes...), term);
  }
  GT_UNROLL for (int p = 0; p < Pixels; ++p) {
    store(run.out + p * run.channels + c, reducer.result(state[p], run, p, c), lanes...);
  }
}

template <int Pixels, class Reducer>
GT_INLINE void reduce_pixels(const Reducer& reducer, Run& run) {
  int64_t c = 0;
  for (; c + kLanes <= run.channels; c += kLanes) reduce_vector<Pixels>(reducer, run, c);
  if (c < run.channels) reduce_vector<Pixels>(reducer, run, c, static_cast<int>(run.channels - c));
  run.corner += Pixels * run.step;
  run.out += Pixels * run.channels;
  run.pixel += Pixels;
  run.x += Pixels;
}

inline Tap* list_taps(Tap* tap, const Image& in, const Window& window, Range ys, Range xs) {
  for (int64_t i = ys.begin; i < ys.end; ++i) {
    for (int64_t j = xs.begin; j < xs.end; ++j) {
      *tap++ = {i * window.y.dilation * in.row_stride + j * window.x.dilation * in.pixel_stride,
                i * window.x.taps + j};
    }
  }
  return tap;
}

// The output is dense and channels-last. The input's channels are adjacent.
template <class Reducer>
GT_NOINLINE void slide(const Image& in, const Window& window, float* out, const Reducer reducer,
                       const Epilogue& epilogue, Range rows) {
  const Axis &y = window.y, &x = window.x;
  if (rows.empty()) return;
  Tap* const taps = scratch<Tap>(kOffsetsSlot, window.taps());
  const int64_t room = in.width + x.padding - (x.taps - 1) * x.dilation;
  const int64_t inner_end = least(x.outputs, ceil_div(room, x.stride));
  Position at(rows.begin, y.outputs, 1);
  for (int64_t row = rows.begin; row < rows.end; ++row, at.advance()) {
    const Range ys = y.taps_inside(at.y, in.height),
                pixels = {row * x.outputs, (row + 1) * x.outputs};
    const float* corner = in.data + at.image * in.batch_stride + y.input(at.y) * in.row_stride +
                          x.input(0) * in.pixel_stride;
    Run run = {corner,
               out + pixels.begin * in.channels,
               x.stride * in.pixel_stride,
               in.channels,
               pixels.begin,
               at.y,
               0,
               taps,
               taps};
    while (run.x < x.outputs) {
      const Range xs = x.taps_inside(run.x, in.width);
      const int64_t end = xs.size() == x.taps ? inner_end : run.x + 1;
      run.last = list_taps(taps, in, window, ys, xs);
      while (run.x + Reducer::kPixels <= end) reduce_pixels<Reducer::kPixels>(reducer, run);
      while (run.x < end) reduce_pixels<1>(reducer, run);
    }
    epilogue(out, in.channels, pixels, {0, in.channels});
  }
}

}  // namespace gt
