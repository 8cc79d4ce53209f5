// The geometry of windows that slide over images, as convolution and pooling share it.
#pragma once

#include "work.h"

namespace gt {

struct Image {
  const float* data;
  int64_t batch, channels, height, width;
  int64_t batch_stride, channel_stride, row_stride, pixel_stride;
};

// One direction of a window. Only the padding in front is given: `outputs` implies the rest.
struct Axis {
  int64_t taps, stride, padding, dilation, outputs;

  int64_t input(int64_t output, int64_t tap = 0) const {
    return output * stride - padding + tap * dilation;
  }
  // The length of the padded input that is read.
  int64_t span() const { return (outputs - 1) * stride + (taps - 1) * dilation + 1; }
  // The taps of one output that fall inside an input of this size.
  Range taps_inside(int64_t output, int64_t size) const {
    Range inside = {0, taps};
    while (!inside.empty() && input(output, inside.begin) < 0) ++inside.begin;
    while (!inside.empty() && input(output, inside.end - 1) >= size) --inside.end;
    return inside;
  }
};

struct Window {
  Axis y, x;
  int64_t taps() const { return y.taps * x.taps; }
  int64_t outputs() const { return y.outputs * x.outputs; }
  bool pads(int64_t height, int64_t width) const {
    return y.padding || x.padding || y.span() > height || x.span() > width;
  }
};

// The output is dense and channels-last. Weights are dense [filter][channel][y][x], or, if
// `packed`, each group's are strips of filters. Pooling has none.
struct Conv {
  Image in;
  Window window;
  const float* weights;
  bool packed;
  float* out;
  int64_t filters, groups;
  // Set if a weight that is not finite meets padding: some of ATen's kernels skip that, and others
  // make NaN of it.
  bool* bad = nullptr;

  bool is_padded() const { return window.pads(in.height, in.width); }
  int64_t depth() const { return in.channels / groups * window.taps(); }
  int64_t pixels() const { return in.batch * window.outputs(); }
  // Rows are counted through the whole batch.
  int64_t rows() const { return in.batch * window.y.outputs; }
};

// Counts through the (image, y, x) of a grid without dividing at each step.
struct Position {
  int64_t image, y, x, height, width;
  Position(int64_t index, int64_t height, int64_t width)
      : image(index / width / height),
        y(index / width % height),
        x(index % width),
        height(height),
        width(width) {}
  void advance() {
    if (++x == width) next_row();
  }
  void next_row() {
    x = 0;
    if (++y == height) y = 0, ++image;
  }
};

}  // namespace gt
