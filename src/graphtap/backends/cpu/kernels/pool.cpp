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

void max_pool_rows(const Conv& pool, Range rows, const Epilogue& epilogue) {
  slide(pool.in, pool.window, pool.out, Largest{}, epilogue, rows);
}

void max_pool(const Conv& pool, const Epilogue& epilogue, int thread, int threads) {
  max_pool_rows(pool, share(pool.rows(), thread, threads), epilogue);
}

}  // namespace gt
