// How a product with narrow weights is cut between threads, and into blocks and tiles.
//
// The arithmetic is a class with these members:
//   kRowBytes      how far apart the prepared rows of a block lie
//   leading_rows   how many rows of its own come before those of X
//   prepare        (to, row, ks): converts a row of X, or one of its own if the number is negative
//   begin          (tile): does what all the tiles of a block share
//   multiply       (tile, rows): adds the product of that many prepared rows and the tile's block
//   tile_rows      (): the height of its tallest tile
//   finish         (c, column_sums, rows, cols): completes those sums, and says if they are good.
//                  The column sums are the panel's, or else the results of the leading row
#pragma once

#include "panels.h"

namespace gt {

// So few results are stored at a time that the next tile need not wait for them.
constexpr int64_t kFinishedRows = 12;

// Some prepared rows of X, a block of a panel, and their part of C, whose rows are kPanelCols long.
struct Tile {
  const char* x;
  PanelBlock w;
  float* c;
  int64_t depth;
  bool accumulate;
};

// The vectors across a tile that has this many rows and registers for its sums.
constexpr int tile_vectors(int rows, int sums) {
  int vectors = kPanelVectors;
  while (vectors > 1 && vectors * rows > sums) vectors /= 2;
  return vectors;
}
constexpr int kTileSums = kRegisters * 3 / 4;

template <int Rows, int Vectors>
struct Sums {
  Vec of[Rows][Vectors];

  GT_INLINE Sums(const Tile& t, int first) {
    each([&](int r, int v) GT_LAMBDA {
      of[r][v] = t.accumulate ? load(t.c + r * kPanelCols + (first + v) * kLanes) : Vec{};
    });
  }
  GT_INLINE void save(const Tile& t, int first) {
    each([&](int r, int v)
             GT_LAMBDA { store(t.c + r * kPanelCols + (first + v) * kLanes, of[r][v]); });
  }
  template <class Visit>
  static GT_INLINE void each(Visit visit) {
    GT_UNROLL for (int r = 0; r < Rows; ++r) {
      GT_UNROLL for (int v = 0; v < Vectors; ++v) visit(r, v);
    }
  }
};

// Goes through a block's steps, and fetches ahead at the tile's pace.
template <int Rows>
struct Cursor {
  const char *at, *ahead;
  int64_t pace;

  GT_INLINE Cursor(const Tile& t, int first)
      : at(t.w.data + first * sizeof(Vec)), ahead(t.w.ahead), pace(t.w.pace) {}
  GT_INLINE Cells operator[](int v) const { return load_cells(at + v * sizeof(Vec)); }
  GT_INLINE void next() {
    __builtin_prefetch(ahead, 0, Rows > 4 ? 2 : 3);
    if (Rows <= 4) __builtin_prefetch(ahead + 64, 0, 3);
    at += kStepBytes, ahead += pace;
  }
};

// Covers the rows with Kernel::run<Rows>(tile, extra...): the tallest tiles first.
template <class Kernel, int Rows, class... Extra>
GT_INLINE void in_tiles(Tile& t, int64_t rows, const Extra&... extra) {
  for (; rows >= Rows; rows -= Rows) {
    Kernel::template run<Rows>(t, extra...);
    t.x += Rows * Kernel::kRowBytes, t.c += Rows * kPanelCols;
  }
  if constexpr (Rows > 1) in_tiles<Kernel, (Rows > 4 ? 4 : (Rows + 1) / 2)>(t, rows, extra...);
}

// Hands finished rows to the epilogue, and stores what that makes of them.
inline void deliver(const NarrowProduct& p, float* c, Range rows, Range cols,
                    const Epilogue& epilogue) {
  epilogue.from(rows.begin, cols.begin)(c, kPanelCols, {0, rows.size()}, {0, cols.size()});
  if (!p.c) return;
  for (int64_t row = rows.begin; row < rows.end; ++row, c += kPanelCols)
    copy(static_cast<float*>(p.c) + row * p.n + cols.begin, c, cols.size());
}

// Prepares the rows once, and multiplies them by one panel after another.
template <class Arithmetic>
bool multiply_rows(const NarrowProduct& p, const Panels& panels, const Arithmetic& arithmetic,
                   Range rows, Range cols, const Epilogue& epilogue) {
  const Range all = {0, panels.depth};
  const int64_t leading = arithmetic.leading_rows, height = leading + rows.size();
  const int64_t block_bytes = height * Arithmetic::kRowBytes;
  char* const x = scratch<char>(kInputSlot, ceil_div(all.end, kBlockDepth) * block_bytes);
  float* const c = scratch(kOutputSlot, height * kPanelCols);
  for (int64_t row = 0; row < height; ++row) {
    char* to = x + row * Arithmetic::kRowBytes;
    const int64_t source = row < leading ? row - leading : rows.begin + row - leading;
    for (int64_t k = 0; k < all.end; k += kBlockDepth, to += block_bytes)
      arithmetic.prepare(to, source, all.piece(k, kBlockDepth));
  }

  const int64_t tiles = most(height / arithmetic.tile_rows(), 1);
  bool good = true;
  for (int64_t col = cols.begin; col < cols.end; col += kPanelCols) {
    const Range panel = cols.piece(col, kPanelCols);
    const float* const column_sums = panels.has_column_sums() ? panels.column_sums(col) : c;
    for (int64_t k = 0; k < all.end; k += kBlockDepth) {
      const Range ks = all.piece(k, kBlockDepth);
      Tile tile = {x + k / kBlockDepth * block_bytes, panels.block(col, ks, tiles), c, ks.size(),
                   k > 0};
      arithmetic.begin(tile);
      for (int64_t top = 0; top < height; top += kFinishedRows) {
        const int64_t first = most(top, leading), end = least(top + kFinishedRows, height);
        arithmetic.multiply(tile, end - top);
        if (ks.end < all.end) continue;
        const Range done = rows.piece(rows.begin + first - leading, end - first);
        good &= arithmetic.finish(c + first * kPanelCols, column_sums, done, panel.size());
        deliver(p, c + first * kPanelCols, done, panel, epilogue);
      }
    }
  }
  return good;
}

template <class Arithmetic>
bool multiply_panels(const NarrowProduct& whole, const Epilogue& epilogue, int thread,
                     int threads) {
  // Prepared rows should stay in the L2 cache, but fewer than this would wait for the weights.
  constexpr int64_t kPreparedBytes = 384 << 10, kFewestRows = 96, kMostRows = 192;
  bool good = true;
  for_items(whole.batches, thread, threads, [&](int64_t batch, int part, int parts) {
    NarrowProduct p = whole;
    p.x.data += batch * p.x.batch_bytes, p.w.data += batch * p.w.batch_bytes;
    if (p.c) p.c = static_cast<float*>(p.c) + batch * p.m * p.n;
    const Panels panels(p);
    const Arithmetic arithmetic(p, panels);
    const Portion own = share_grid(p.m, 1, p.n, part, parts, 16, 64, kPanelCols);
    if (own.cols.empty()) return;
    const int64_t fitting = kPreparedBytes * kBlockDepth / (Arithmetic::kRowBytes * panels.depth);
    const int64_t step = even_block(own.rows.size(), least(most(fitting, kFewestRows), kMostRows),
                                    arithmetic.tile_rows());
    for (int64_t row = own.rows.begin; row < own.rows.end; row += step) {
      good &= multiply_rows(p, panels, arithmetic, own.rows.piece(row, step), own.cols,
                            epilogue.from(batch * p.m, 0));
    }
  });
  return good;
}

}  // namespace gt
