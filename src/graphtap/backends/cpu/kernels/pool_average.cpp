#include "pool_average.h"

#include "slide.h"

namespace gt {
namespace {

struct Mean {
  using State = Vec;
  static constexpr int kPixels = 4;
  const Window& window;
  int64_t height, width, divisor;
  bool count_padding;

  Vec start(const Run&) const { return Vec{}; }
  int term(const Tap&, int64_t) const { return 0; }
  void add(Vec& sum, Vec x, int) const { sum += x; }
  Vec result(Vec sum, const Run& run, int p, int64_t) const {
    // With ceil_mode a window may reach past the padding, and that part never counts.
    const auto padded = [](const Axis& axis, int64_t output, int64_t size) {
      return least(axis.taps, size + axis.padding - axis.input(output));
    };
    const int64_t count = count_padding
                              ? padded(window.y, run.y, height) * padded(window.x, run.x + p, width)
                              : run.last - run.first;
    return sum / static_cast<float>(divisor ? divisor : count);
  }
};

}  // namespace

void avg_pool(const Image& in, const Window& window, bool count_padding, int64_t divisor,
              float* out, const Epilogue& epilogue, int thread, int threads) {
  slide(in, window, out, Mean{window, in.height, in.width, divisor, count_padding}, epilogue,
        share(in.batch * window.y.outputs, thread, threads));
}

}  // namespace gt
