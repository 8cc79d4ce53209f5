#include "pool_indices.h"

#include "slide.h"

namespace gt {
namespace {

// Also writes where in its image each result was found: as in eager, the first largest value, or
// the last NaN.
struct LargestAndPlace {
  struct State {
    Vec best;
    IVec place;  // from the window's corner
  };
  static constexpr int kPixels = 2;
  const Window& window;
  int64_t width;
  const int32_t* places;  // of each tap
  int64_t* indices;

  State start(const Run& run) const {
    return {splat(-kInfinity), run.first == run.last ? IVec{} : term(*run.first, 0)};
  }
  IVec term(const Tap& tap, int64_t) const { return IVec{} + places[tap.index]; }
  void add(State& state, Vec x, IVec place) const {
    const IVec better = (x > state.best) | (x != x);
    state = {better ? x : state.best, better ? place : state.place};
  }
  Vec result(const State& state, const Run& run, int p, int64_t c) const {
    typedef int64_t Wide __attribute__((vector_size(8 * kLanes)));
    const int64_t corner = window.y.input(run.y) * width + window.x.input(run.x + p);
    const Wide found = __builtin_convertvector(state.place, Wide) + corner;
    int64_t* to = indices + (run.pixel + p) * run.channels + c;
    if (c + kLanes <= run.channels) {
      __builtin_memcpy(to, &found, sizeof found);
    } else {
      __builtin_memcpy(to, &found, (run.channels - c) * sizeof *to);
    }
    return state.best;
  }
};

}  // namespace

void max_pool_with_indices(const Image& in, const Window& window, float* out, int64_t* indices,
                           int thread, int threads) {
  int32_t* const places = scratch<int32_t>(kRowsSlot, window.taps());
  for (int64_t tap = 0; tap < window.taps(); ++tap) {
    places[tap] = tap / window.x.taps * window.y.dilation * in.width +
                  tap % window.x.taps * window.x.dilation;
  }
  slide(in, window, out, LargestAndPlace{window, in.width, places, indices}, Epilogue(),
        share(in.batch * window.y.outputs, thread, threads));
}

void max_pool_gradient(const float* gradient, const int64_t* indices, float* out, int64_t batch,
                       int64_t channels, int64_t pooled, int64_t pixels, int thread, int threads) {
  for_items(batch, thread, threads, [=](int64_t image, int part, int parts) {
    const Range own = share(channels, part, parts, kLanes);
    float* const to = out + image * pixels * channels;
    for (int64_t pixel = 0; pixel < pixels; ++pixel)
      fill(to + pixel * channels + own.begin, 0, own.size());
    for (int64_t pixel = image * pooled; pixel < (image + 1) * pooled; ++pixel) {
      for (int64_t c = own.begin; c < own.end; ++c) {
        const uint64_t index = indices[pixel * channels + c];
        if (index < static_cast<uint64_t>(pixels))
          to[index * channels + c] += gradient[pixel * channels + c];
      }
    }
  });
}

}  // namespace gt
