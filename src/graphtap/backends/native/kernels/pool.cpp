#include "pool.h"

#include "slide.h"

namespace gt {
namespace {

struct Largest {
  using State = Vec;
  static constexpr int kPixels = 4;

  Vec start(const Run&) const { return splat(-kInfinity); }
  int term(const Tap&, int64_t) const { return 0; }
  void add(Vec& best, Vec x, int) const { best = maximum(x, best); }
  Vec result(Vec best, const Run&, int, int64_t) const { return best; }
};

}  // namespace

void max_pool(const Image& in, const Window& window, float* out, const Epilogue& epilogue, int thread, int threads) {
  slide(in, window, out, Largest{}, epilogue, thread, threads);
}

}  // namespace gt
