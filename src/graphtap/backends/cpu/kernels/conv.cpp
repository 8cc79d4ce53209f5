#include "conv.h"

namespace gt {
namespace {

constexpr int64_t kWindowFloats = 96 * 1024;  // of the input, for one block of pixels

// Copies rows of the padded images, stacked into one tall image, to scratch memory.
Image stage(const Image& in, const Window& window, Range rows) {
  const int64_t height = window.y.span(), width = window.x.span(), channels = in.channels;
  const bool planar = in.pixel_stride == 1 && in.channel_stride != 1;
  // A stride of a large power of two would put all the pixels of a tile in one set of the cache.
  const int64_t pixel = planar ? 1 : channels + (channels % 256 ? 0 : kStrip), row = pixel * width;
  const int64_t planes = planar ? channels : 1, plane = row * rows.size();
  float* const staged = scratch(kInputSlot, planes * plane);
  const int64_t left = least(window.x.padding, width), count = least(in.width, width - left);
  const bool dense = planar || (in.channel_stride == 1 && in.pixel_stride == pixel);
  for (int64_t c = 0; c < planes; ++c) {
    Position at(rows.begin, height, 1);
    for (int64_t r = 0; r < rows.size(); ++r, at.advance()) {
      float* to = staged + c * plane + r * row;
      const int64_t y = at.y - window.y.padding, copied = y >= 0 && y < in.height ? count : 0;
      const float* from =
          in.data + at.image * in.batch_stride + c * in.channel_stride + y * in.row_stride;
      fill(to, 0, left * pixel);
      if (dense) {
        copy(to + left * pixel, from, copied * pixel);
      } else {
        copy_matrix(to + left * pixel, pixel, {from, in.pixel_stride, in.channel_stride}, copied,
                    channels);
      }
      fill(to + (left + copied) * pixel, 0, (width - left - copied) * pixel);
    }
  }
  return {staged - rows.begin * row, in.batch, channels, height, width, height * row,
          planar ? plane : 1,        row,      pixel};
}

// Whether each output pixel depends on one input pixel, and these lie at equal distances.
bool is_matrix_product(const Conv& conv) {
  const Image& in = conv.in;
  const auto plain = [](const Axis& axis, int64_t size) {
    return axis.taps == 1 && axis.stride == 1 && axis.padding == 0 && axis.outputs == size;
  };
  return conv.groups == 1 && plain(conv.window.y, in.height) && plain(conv.window.x, in.width) &&
         in.row_stride == in.width * in.pixel_stride &&
         (in.batch == 1 || in.batch_stride == in.height * in.row_stride);
}

}  // namespace

Windows windows_of(const Image& image, const Window& window, int64_t channels, Range pixels) {
  const Axis &y = window.y, &x = window.x;
  Position at(pixels.begin, y.outputs, x.outputs);
  const Position last(pixels.end - 1, y.outputs, x.outputs);
  const bool padded = window.pads(image.height, image.width);
  const Range rows = {at.image * y.span() + at.y * y.stride,
                      last.image * y.span() + last.y * y.stride + (y.taps - 1) * y.dilation + 1};
  const Image in = padded ? stage(image, window, rows) : image;

  int64_t* const pixel_offsets = scratch<int64_t>(kRowsSlot, pixels.size());
  for (int64_t p = 0; p < pixels.size(); at.next_row()) {
    const int64_t count = least(x.outputs - at.x, pixels.size() - p),
                  step = x.stride * in.pixel_stride;
    strided_offsets(pixel_offsets + p, count, step,
                    at.image * in.batch_stride + at.y * y.stride * in.row_stride + at.x * step);
    p += count;
  }
  const int64_t taps = window.taps();
  int64_t* const tap_offsets = scratch<int64_t>(kOffsetsSlot, channels * taps);
  for (int64_t i = 0; i < y.taps; ++i) {
    for (int64_t j = 0; j < x.taps; ++j) {
      tap_offsets[i * x.taps + j] =
          i * y.dilation * in.row_stride + j * x.dilation * in.pixel_stride;
    }
  }
  for (int64_t k = taps; k < channels * taps; ++k)
    tap_offsets[k] = tap_offsets[k - taps] + in.channel_stride;
  return {in.data, in.channel_stride, pixel_offsets, tap_offsets};
}

void convolve(const Conv& conv, Range pixels, Range cols, const Epilogue& epilogue) {
  if (cols.empty()) return;
  if (is_matrix_product(conv)) {
    const Lhs a = {conv.in.data, conv.in.pixel_stride, conv.in.channel_stride};
    return compute(
        {a, weights_of(conv, 0), conv.out, conv.filters, conv.pixels(), conv.filters, conv.depth()},
        pixels, cols, epilogue);
  }
  const int64_t channels = conv.in.channels / conv.groups, filters = conv.filters / conv.groups;
  const int64_t inputs_per_pixel = conv.in.channels * conv.window.y.stride * conv.window.x.stride;
  const int64_t limit =
      most(most(96, least(1024, kWindowFloats / most(inputs_per_pixel, 1))), conv.window.x.outputs);
  const int64_t step = even_block(pixels.size(), limit, kTileRows);
  for (int64_t pixel = pixels.begin; pixel < pixels.end; pixel += step) {
    const Range part = pixels.piece(pixel, step);
    const Windows windows = windows_of(conv.in, conv.window, channels, part);
    for (int64_t group = 0; group < conv.groups; ++group) {
      const Lhs a = {windows.data + group * channels * windows.channel_stride, 0, 0,
                     windows.pixel_offsets, windows.tap_offsets};
      float* const out = conv.out + pixel * conv.filters + group * filters;
      compute({a, weights_of(conv, group), out, conv.filters, conv.pixels(), filters, conv.depth()},
              {0, part.size()}, cols, epilogue.from(pixel, group * filters));
    }
  }
}

void conv_rows(const Conv& conv, Range rows, const Epilogue& epilogue) {
  const int64_t width = conv.window.x.outputs;
  const Range pixels = {rows.begin * width, rows.end * width},
              cols = {0, conv.filters / conv.groups};
  checking_weights(conv, epilogue,
                   [&](const Epilogue& watchful) { convolve(conv, pixels, cols, watchful); });
}

void conv(const Conv& conv, const Epilogue& epilogue, int thread, int threads) {
  const Portion own = share_grid(conv.pixels(), 1, conv.filters / conv.groups, thread, threads);
  checking_weights(conv, epilogue,
                   [&](const Epilogue& watchful) { convolve(conv, own.rows, own.cols, watchful); });
}

}  // namespace gt
