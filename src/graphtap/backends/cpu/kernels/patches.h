// The windows of a channels-last image of 16-bit floats, as the rows of a matrix.
#pragma once

#include "dots.h"
#include "image.h"

namespace gt {

// A row is ordered [y][x][channel]. Strides count elements.
struct Patches {
  int64_t channels, height, width, batch_stride, row_stride, pixel_stride;
  Window window;

  // Copies the elements `ks` of a row, and may write a vector too many.
  void copy(char* to, const char* image, int64_t pixel, Range ks) const {
    const Position at(pixel, window.y.outputs, window.x.outputs);
    const int64_t left = window.x.input(at.x), taps = window.x.taps;
    const bool is_inside = left >= 0 && window.x.input(at.x, taps - 1) < width;
    // Neighbouring taps are copied as one run if they can be.
    const int64_t joined = is_inside && window.x.dilation * pixel_stride == channels ? taps : 1;
    int64_t k = 0;
    for (int64_t i = 0; i < window.y.taps; ++i) {
      const int64_t y = window.y.input(at.y, i);
      for (int64_t j = 0; j < taps; j += joined, k += joined * channels) {
        const int64_t x = window.x.input(at.x, j);
        const Range run = {most(k, ks.begin), least(k + joined * channels, ks.end)};
        const bool is_padding = y < 0 || y >= height || x < 0 || x >= width;
        const int64_t from = at.image * batch_stride + y * row_stride + x * pixel_stride;
        copy_cells(to + 2 * (run.begin - ks.begin), image + 2 * (from + run.begin - k),
                   is_padding ? 0 : 2 * run.size(), 2 * run.size());
      }
    }
  }
};

}  // namespace gt
