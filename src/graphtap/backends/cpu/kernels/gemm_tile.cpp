#include "gemm_tile.h"

namespace gt {
namespace {

template <int Rows, int Vectors>
void multiply_tiles(Block& block, int64_t row, int64_t tiles, int64_t col, int last_lanes) {
  const int64_t step = block.b.step, next_vector = kLanes == kStrip ? block.b.strip_stride : kLanes;
  for (; tiles > 0; --tiles, row += Rows) {
    const float* a[Rows];
    GT_UNROLL for (int r = 0; r < Rows; ++r) a[r] = block.a.start(row + r);
    const float* b = block.b.at(col);
    Vec sum[Rows][Vectors] = {};
    const int64_t *offset = block.a.offsets, *end = offset + block.depth;
    do {
      block.ahead.advance();
      const int64_t* pause = end - offset > kPrefetchPeriod ? offset + kPrefetchPeriod : end;
      do {
        Vec columns[Vectors];
        GT_UNROLL for (int v = 0; v < Vectors; ++v) columns[v] =
            in_register(load(b + v * next_vector));
        GT_UNROLL for (int r = 0; r < Rows; ++r) {
          const Vec x = splat(a[r][*offset]);
          GT_UNROLL for (int v = 0; v < Vectors; ++v) sum[r][v] = fma(x, columns[v], sum[r][v]);
        }
        b += step;
      } while (++offset != pause);
    } while (offset != end);

    const int64_t stride = block.c_stride;
    float* const corner = block.c + row * stride + col;
    if (block.accumulate) {
      const float* c = corner;
      GT_UNROLL for (int r = 0; r < Rows; ++r, c += stride) {
        GT_UNROLL for (int v = 0; v < Vectors - 1; ++v) sum[r][v] += load(c + v * kLanes);
        sum[r][Vectors - 1] += load(c + (Vectors - 1) * kLanes, last_lanes);
      }
    }
    float* c = corner;
    GT_UNROLL for (int r = 0; r < Rows; ++r, c += stride) {
      GT_UNROLL for (int v = 0; v < Vectors - 1; ++v) store(c + v * kLanes, sum[r][v]);
      store(c + (Vectors - 1) * kLanes, sum[r][Vectors - 1], last_lanes);
    }
  }
}

using TileFunction = void (*)(Block&, int64_t, int64_t, int64_t, int);

template <int Vectors>
constexpr TileFunction kTilesOfWidth[kTileRows] = {
    multiply_tiles<1, Vectors>, multiply_tiles<2, Vectors>, multiply_tiles<3, Vectors>,
    multiply_tiles<4, Vectors>, multiply_tiles<5, Vectors>, multiply_tiles<6, Vectors>,
};
constexpr const TileFunction* kTiles[] = {kTilesOfWidth<1>, kTilesOfWidth<2>,
                                          kTilesOfWidth<kTileVectors - 1>,
                                          kTilesOfWidth<kTileVectors>};

}  // namespace

void multiply(Block& block, Range rows, int64_t cols) {
  // Tiles of near-equal height and width, because one row or vector alone cannot keep the FMA units
  // busy.
  const uint32_t count = rows.size(), tiles = (count + kTileRows - 1) / kTileRows;
  const uint32_t height = count / tiles, taller = count % tiles;
  for (int64_t col = 0, vectors; col < cols; col += vectors * kLanes) {
    const int64_t left = ceil_div(cols - col, kLanes);
    vectors =
        kTileVectors > 2 && left == kTileVectors + 1 ? kTileVectors - 1 : least(left, kTileVectors);
    const int last_lanes = lanes_for(cols - col - (vectors - 1) * kLanes);
    const TileFunction* of_height = kTiles[vectors - 1];
    if (taller) of_height[height](block, rows.begin, taller, col, last_lanes);
    of_height[height - 1](block, rows.begin + taller * (height + 1), tiles - taller, col,
                          last_lanes);
  }
}

}  // namespace gt
