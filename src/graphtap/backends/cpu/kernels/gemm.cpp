#include "gemm.h"

#include "gemm_dot.h"
#include "gemm_row.h"

namespace gt {
namespace {

constexpr int64_t kPanel = 64;             // columns that are finished together
constexpr int64_t kMaxDepth = 512;         // a panel this deep, the next one and...
constexpr int64_t kLhsFloats = 96 * 1024;  // ...this much of A stay in a core's L2 cache
constexpr int64_t kResultFloats = 64 * 1024;
constexpr int64_t kEpilogueRows = 24;
constexpr int64_t kFewRows = 32;

// Copies B[ks, cols] to strips.
GT_NOINLINE Strips pack(float* to, const Rhs& b, Range ks, Range cols) {
  const int64_t depth = ks.size(), width = cols.size();
  const Strips strips = {to, kStrip, (depth | 1) * kStrip};
  const float* from = b.data + ks.begin * b.k_stride + cols.begin * b.col_stride;
  const auto target = [&](int64_t col) { return const_cast<float*>(strips.at(col)); };
  if (b.k_stride == 1 && b.col_stride != 1) {
    for (int64_t col = 0; col < width; col += kStrip) {
      copy_transposed(target(col), kStrip, from + col * b.col_stride, b.col_stride,
                      least(kStrip, width - col), depth, true);
    }
    return strips;
  }
  const int64_t whole = b.col_stride == 1 ? width & -kStrip : 0, k_stride = b.k_stride;
  for (int64_t k = 0; k < depth; ++k, from += k_stride) {
    float* strip = to + k * kStrip;
    for (int64_t col = 0; col < whole; col += kStrip, strip += strips.strip_stride)
      copy(strip, from + col, kStrip);
    for (int64_t col = whole; col < width; col += kLanes) {
      store(target(col) + k * kStrip,
            gather(from + col * b.col_stride, b.col_stride, lanes_for(width - col)));
    }
  }
  return strips;
}

Strips packed_from(const Product& p, int64_t k, int64_t col) {
  const Strips whole = {p.b.data + k * kStrip, kStrip, p.depth * kStrip};
  return {whole.at(col), whole.step, whole.strip_stride};
}

// The size of the blocks of B, and whether they are read where they lie.
struct Blocking {
  int64_t depth, width;
  bool in_place;
  bool tall = false;  // the weights are one small block
};

Blocking choose_blocking(const Product& p) {
  const int64_t rows = p.rows, cols = p.cols;
  const bool by_rows = !p.b.packed && p.b.col_stride == 1;
  // With small weights it is A and C that cost traffic, so their rows are read and written whole.
  if (rows > 16 * kFewRows && p.depth * cols <= 16384 && p.depth <= kMaxDepth)
    return {p.depth, cols, p.b.packed, true};
  // Nothing hides the wait for the first block, so blocks are small where there is little else to
  // do.
  const bool shallow = rows > kTileRows && rows <= kFewRows && p.depth * cols > 2 * kColdFloats;
  if (!by_rows) return {even_block(p.depth, shallow ? 256 : kMaxDepth, kLanes), kPanel, p.b.packed};
  if (p.b.k_stride <= 2 * kPanel) return {even_block(p.depth, kMaxDepth), kPanel, true};
  // Memory is fast only in long runs, so the less each weight is used, the wider and shallower the
  // blocks.
  if (rows <= kTileRows) return {even_block(p.depth, 64), cols, true};
  // A copy has too few uses to pay, unless rows a large power of two apart would crowd each other
  // out of L2.
  const bool in_place = rows <= 2 * kFewRows && p.b.k_stride % 2048;
  if (rows <= 128) return {even_block(p.depth, 128), even_block(cols, 128, kPanel), in_place};
  return {even_block(p.depth, kMaxDepth), kPanel, false};
}

// Fetches those rows of A or of C, whichever are longer, during the product of as many.
Prefetcher rows_prefetcher(const Product& p, int64_t row, int64_t count) {
  const int64_t calls = count / kTileRows * ceil_div(p.cols, kTileVectors * kLanes) *
                        ceil_div(p.depth, kPrefetchPeriod);
  if (p.depth > p.cols && p.a.row_stride == p.depth)
    return {p.a.data + row * p.depth, 1, count * p.depth, 0, calls};
  return {p.c + row * p.c_stride, 1, count * p.cols, 0, calls};
}

// Multiplies rows of A, which fit the cache, by one block of B after another, fetching each during
// the one before.
void multiply_blocks(const Product& p, const Blocking& blocking, Range rows, Range cols,
                     const int64_t* offsets, const Epilogue& epilogue) {
  const Range all = {0, p.depth};
  // A last strip is not left on its own.
  const auto panel = [&](int64_t col) {
    return cols.piece(col, blocking.width + (cols.end - col <= blocking.width + kStrip) * kStrip);
  };
  // The processor foresees a single pass by itself.
  const bool single_pass = blocking.in_place && rows.size() <= kTileRows;
  const bool streams =
      !single_pass && (p.depth * cols.size() > kColdFloats || rows.size() > kFewRows);
  const int64_t row_step = even_block(rows.size(), kEpilogueRows, kTileRows);
  for (int64_t k = 0; k < p.depth; k += blocking.depth) {
    const Range ks = all.piece(k, blocking.depth);
    const Broadcast a =
        p.a.k_offsets
            ? Broadcast{p.a.data, p.a.row_stride, p.a.row_offsets, p.a.k_offsets + k}
            : Broadcast{p.a.data + k * p.a.k_stride, p.a.row_stride, p.a.row_offsets, offsets};
    for (Range part = panel(cols.begin); !part.empty(); part = panel(part.end)) {
      Block block = {a,
                     strips_of(p, blocking.in_place, ks, part),
                     p.c + part.begin,
                     p.c_stride,
                     ks.size(),
                     p.accumulate || k > 0};
      if (streams) {
        const int64_t calls = ceil_div(rows.size(), kTileRows) *
                              ceil_div(part.size(), kTileVectors * kLanes) *
                              ceil_div(ks.size(), kPrefetchPeriod);
        block.ahead = part.end < cols.end ? prefetcher(p, ks, panel(part.end), calls)
                                          : prefetcher(p, all.piece(ks.end, blocking.depth),
                                                       panel(cols.begin), calls);
      }
      for (int64_t row = rows.begin; row < rows.end; row += row_step) {
        if (blocking.tall) block.ahead = rows_prefetcher(p, row + row_step, row_step);
        multiply(block, rows.piece(row, row_step), part.size());
        if (ks.end == p.depth) epilogue(p.c, p.c_stride, rows.piece(row, row_step), part);
      }
    }
  }
}

bool suits_dots(const Product& p) {
  const bool along_k =
      !p.b.packed && p.b.k_stride == 1 && p.a.k_stride == 1 && !p.a.row_offsets && !p.a.k_offsets;
  // Sums across lanes need depth to pay for them.
  return along_k && (p.rows <= least(kFewRows, 2 + p.depth / 12) || p.cols <= kDotCols);
}

void compute_dots(const Product& p, Range rows, Range cols) {
  // The rows of A are read so often that they must stay in L1.
  const int64_t limit = p.rows > kDotRows && p.cols > kDotCols ? 6144 / p.rows : p.depth;
  const int64_t step = even_block(p.depth, most(limit, 384), kLanes);
  for (int64_t k = 0; k < p.depth; k += step) {
    multiply_dots({p.a.data + k, p.b.data + k, p.c, p.a.row_stride, p.b.col_stride, p.c_stride,
                   least(step, p.depth - k), p.accumulate || k > 0},
                  rows, cols);
  }
}

// Computes the columns that the kernels for very few rows are faster at, and returns the rest.
Range compute_thin(const Product& p, Range rows, Range cols) {
  if (p.accumulate || p.a.k_stride != 1 || p.a.row_offsets || p.a.k_offsets) return cols;
  const Matrix a = {p.a.data + rows.begin * p.a.row_stride, p.a.row_stride, 1};
  const Matrix w = {p.b.data + cols.begin * p.b.col_stride, p.b.k_stride, p.b.col_stride};
  float* const c = p.c + rows.begin * p.c_stride + cols.begin;
  const bool cold = p.depth * p.cols > 2 * kColdFloats;
  if (p.b.packed) {
    if (p.rows > 1 || cold || p.depth > kMaxDepth) return cols;
    return {
        cols.begin + row_by_strips(c, a.data, packed_from(p, 0, cols.begin), p.depth, cols.size()),
        cols.end};
  }
  if (p.rows == 1 && w.row_stride == 1 && !cold) {
    row_by_columns(c, a.data, w.data, w.col_stride, p.depth, cols.size() & -kLanes);
    return {cols.begin + (cols.size() & -kLanes), cols.end};
  }
  if (w.col_stride != 1 || !cold || p.cols <= 2 * kPanel) return cols;
  for (int64_t row = 0; row < rows.size(); ++row) fill(c + row * p.c_stride, 0, cols.size());
  rows_by_rows(c, p.c_stride, a, w, rows.size(), p.depth, cols.size());
  return {cols.end, cols.end};
}

}  // namespace

Prefetcher prefetcher(const Product& p, Range ks, Range cols, int64_t calls) {
  const Rhs& b = p.b;
  if (ks.empty() || cols.empty()) return {};
  if (b.packed) {
    const float* start = packed_from(p, ks.begin, cols.begin).data;
    return {start, ceil_div(cols.size(), kStrip), ks.size() * kStrip, p.depth * kStrip, calls};
  }
  const float* start = b.data + ks.begin * b.k_stride + cols.begin * b.col_stride;
  if (b.col_stride == 1) return {start, ks.size(), cols.size(), b.k_stride, calls};
  if (b.k_stride == 1) return {start, cols.size(), ks.size(), b.col_stride, calls};
  return {};
}

Strips strips_of(const Product& p, bool in_place, Range ks, Range cols) {
  const Rhs& b = p.b;
  if (b.packed) return packed_from(p, ks.begin, cols.begin);
  if (in_place && cols.size() % kLanes == 0) {
    return {b.data + ks.begin * b.k_stride + cols.begin, b.k_stride, kStrip};
  }
  return pack(scratch(kPackedSlot, (ks.size() + 1) * round_up(cols.size(), kStrip)), b, ks, cols);
}

void compute(const Product& p, Range rows, Range cols, const Epilogue& epilogue) {
  if (rows.empty() || cols.empty()) return;
  if (p.rows <= kTileRows) {
    const Range rest = compute_thin(p, rows, cols);
    epilogue(p.c, p.c_stride, rows, {cols.begin, rest.begin});
    cols = rest;
  }
  if (cols.empty()) return;
  if (p.depth == 0) {
    for (int64_t row = rows.begin; row < rows.end && !p.accumulate; ++row) {
      fill(p.c + row * p.c_stride + cols.begin, 0, cols.size());
    }
    return epilogue(p.c, p.c_stride, rows, cols);
  }
  if (suits_dots(p)) {
    compute_dots(p, rows, cols);
    return epilogue(p.c, p.c_stride, rows, cols);
  }
  const Blocking blocking = choose_blocking(p);
  int64_t offsets[kMaxDepth];
  if (!p.a.k_offsets) strided_offsets(offsets, blocking.depth, p.a.k_stride);
  const int64_t row_step =
      even_block(rows.size(), kLhsFloats / most(blocking.depth, 128), kTileRows);
  // Each step of depth passes over C again, so a very wide C is done in parts that stay in the
  // cache.
  const bool revisited = p.depth > blocking.depth && blocking.width <= 2 * kPanel;
  const int64_t col_step =
      revisited ? even_block(cols.size(), most(kResultFloats / row_step, 32 * kPanel), 2 * kPanel)
                : cols.size();
  for (int64_t row = rows.begin; row < rows.end; row += row_step) {
    for (int64_t col = cols.begin; col < cols.end; col += col_step) {
      multiply_blocks(p, blocking, rows.piece(row, row_step), cols.piece(col, col_step), offsets,
                      epilogue);
    }
  }
}

void gemm(const Gemm& g, const Epilogue& epilogue, int thread, int threads) {
  for_items(g.batches, thread, threads, [&](int64_t batch, int part, int parts) {
    Product p = {g.a, g.b, g.c + batch * g.m * g.n, g.n, g.m, g.n, g.k};
    p.a.data += batch * g.a_batch_stride;
    p.b.data += batch * g.b_batch_stride;
    const Portion own = share_grid(g.m, 1, g.n, part, parts);
    compute(p, own.rows, own.cols, epilogue.from(batch * g.m, 0));
  });
}

}  // namespace gt
