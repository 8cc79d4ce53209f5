#include "conv_backward.h"

#include "conv.h"

namespace gt {

constexpr int64_t kPixels = 512;  // that are multiplied together
constexpr int64_t kFilters = 8;   // that are flipped together, so that writes come in long runs

void flip_weights(const float* weights, float* packed, int64_t filters, int64_t channels,
                  int64_t taps, int thread, int threads) {
  const Range own = share(filters, thread, threads);
  for (int64_t first = own.begin; first < own.end; first += kFilters) {
    for (int64_t c = 0; c < channels; c += kStrip) {
      for (int64_t filter = first; filter < least(first + kFilters, own.end); ++filter) {
        float* const last_tap = packed + c * filters * taps + ((filter + 1) * taps - 1) * kStrip;
        const Matrix by_tap = {weights + (filter * channels + c) * taps, 1, taps};
        for (int64_t line = 0; line < taps; ++line)
          prefetch(by_tap.data + (2 * taps + line) * kStrip);
        copy_matrix(last_tap, -kStrip, by_tap, taps, least(kStrip, channels - c), true);
      }
    }
  }
}

void weight_gradient(const Image& in, const Window& window, const float* gradient, int64_t filters,
                     float* sums, int64_t parts, int thread, int threads) {
  const int64_t depth = in.channels * window.taps();
  for_items(parts, thread, threads, [&](int64_t part, int member, int members) {
    const Range pixels = share(in.batch * window.outputs(), part, parts);
    const Portion own = share_grid(depth, 1, filters, member, members);
    Product product = {{}, {}, sums + part * depth * filters, filters, depth, filters, 0};
    if (pixels.empty()) compute(product, own.rows, own.cols, Epilogue());
    const int64_t step = even_block(pixels.size(), most(kPixels, window.x.outputs));
    for (int64_t pixel = pixels.begin; pixel < pixels.end; pixel += step) {
      const Range block = pixels.piece(pixel, step);
      const Windows windows = windows_of(in, window, in.channels, block);
      product.a = {windows.data, 0, 0, windows.tap_offsets, windows.pixel_offsets};
      product.b = {gradient + pixel * filters, filters, 1};
      product.depth = block.size();
      compute(product, own.rows, own.cols, Epilogue());
      product.accumulate = true;
    }
  });
}

}  // namespace gt
