#include "winograd.h"

namespace gt {
namespace {

constexpr int kIn = 6, kOut = 4;                  // the sides of a tile of inputs and of outputs
constexpr int kGroup = kRegisters == 32 ? 4 : 2;  // tiles that are multiplied together
constexpr int kChunk =
    kIn * kGroup * kLanes;  // transformed inputs: [group][y][channel vector] of [x][tile][lane]
constexpr int kSums = kIn * kOut * kLanes;  // a tile's sums, transformed across: [y][x][lane]

constexpr int kMaxChannels = 64;              // that are multiplied together
constexpr int64_t kInputFloats = 112 * 1024;  // of transformed inputs, which stay in the L2 cache

// The transforms give all outputs of a tile the rounding error of its largest values. So a tile is
// convolved directly if one part of its inputs, or of its outputs, is this many times larger than
// another.
constexpr float kInputRange = 16, kOutputRange = 32;

// The divisors that usually go with the weights are here, where they are paid for once.
GT_INLINE void transform_inputs(Vec* d) {
  const Vec four = splat(4), even1 = fma(-four, d[2], d[4]), odd1 = fma(-four, d[1], d[3]);
  const Vec even2 = d[4] - d[2], odd2 = d[3] - d[1];
  const Vec first = fma(splat(0.25f), even2, d[0] - d[2]), last = fma(-four, odd2, d[5] - d[3]);
  d[0] = first;
  d[1] = (even1 + odd1) * (-1.f / 6);
  d[2] = (even1 - odd1) * (-1.f / 6);
  d[3] = fma(splat(2), odd2, even2) * (1.f / 24);
  d[4] = fma(splat(-2), odd2, even2) * (1.f / 24);
  d[5] = last;
}

GT_INLINE void transform_outputs(const Vec* m, Vec* out) {
  const Vec even1 = m[1] + m[2], odd1 = m[1] - m[2], even2 = m[3] + m[4], odd2 = m[3] - m[4];
  out[0] = m[0] + even1 + even2;
  out[1] = fma(splat(2), odd2, odd1);
  out[2] = fma(splat(4), even2, even1);
  out[3] = fma(splat(8), odd2, odd1) + m[5];
}

struct Tiles {
  const Conv& conv;
  int64_t down, across, vectors;  // tiles in an image; vectors of channels
  float *inputs, *sums;
  bool* direct;  // for each tile of the block

  int64_t count() const { return conv.in.batch * down * across; }
  Position position(int64_t tile) const { return {tile, down, across}; }
  float* inputs_of(int64_t tile, int y) const {
    return inputs + (tile / kGroup * kIn + y) * vectors * kChunk + tile % kGroup * kLanes;
  }
  int64_t pixel(const Position& at, int y) const {
    return (at.image * conv.window.y.outputs + at.y * kOut + y) * conv.window.x.outputs +
           at.x * kOut;
  }
  int height(const Position& at) const { return least(kOut, conv.window.y.outputs - at.y * kOut); }
  int width(const Position& at) const { return least(kOut, conv.window.x.outputs - at.x * kOut); }
};

// The pixels under a tile. Those in the padding are `zeros`.
struct Patch {
  const float* pixels[kIn][kIn];
  const float* zeros;

  GT_INLINE Patch(const Conv& conv, const Position& at, const float* zeros) : zeros(zeros) {
    const Image& in = conv.in;
    for (int i = 0; i < kIn; ++i) {
      for (int j = 0; j < kIn; ++j) {
        const int64_t y = conv.window.y.input(at.y * kOut, i),
                      x = conv.window.x.input(at.x * kOut, j);
        const bool inside = y >= 0 && y < in.height && x >= 0 && x < in.width;
        pixels[i][j] =
            inside ? in.data + at.image * in.batch_stride + y * in.row_stride + x * in.pixel_stride
                   : zeros;
      }
    }
  }
  // Whether the square of 2x2 pixels with this corner lies wholly in the padding.
  bool is_padding(int i, int j) const {
    return pixels[i][j] == zeros && pixels[i][j + 1] == zeros && pixels[i + 1][j] == zeros &&
           pixels[i + 1][j + 1] == zeros;
  }
};

const float* zero_pixel(int64_t channels) {
  float* const zeros = scratch(kInputSlot, channels);
  fill(zeros, 0, channels);
  return zeros;
}

// The largest magnitude in each of N parts of a tile, by lane.
template <int N>
struct Peaks {
  Vec of[N] = {};

  // A NaN is ignored.
  GT_INLINE void take(int part, Vec x) { of[part] = higher((Vec)((IVec)x & 0x7fffffff), of[part]); }
  GT_INLINE float largest() const {
    Vec all = of[0];
    GT_UNROLL for (int part = 1; part < N; ++part) all = higher(all, of[part]);
    return reduce(all, [](Vec a, Vec b) { return higher(a, b); });
  }
  GT_INLINE bool is_below(int part, float floor) const { return !any(of[part] >= floor); }
};

// Transforms the inputs, and marks the tiles whose range is too wide. The parts compared are the
// nine squares of 2x2 pixels, since every window holds one of them.
void load_tiles(const Tiles& tiles, Range block) {
  const int64_t channels = tiles.conv.in.channels, next_row = tiles.vectors * kChunk;
  const float* const zeros = zero_pixel(channels);
  Position at = tiles.position(block.begin);
  for (int64_t tile = 0; tile < block.size(); ++tile, at.advance()) {
    const Patch patch(tiles.conv, at, zeros);
    float* to = tiles.inputs_of(tile, 0);
    Peaks<9> squares;
    for (int64_t c = 0; c < channels; c += kLanes, to += kChunk) {
      Vec across[kIn][kIn], d[kIn];
      GT_UNROLL for (int i = 0; i < kIn; ++i) {
        GT_UNROLL for (int j = 0; j < kIn; ++j) d[j] = load(patch.pixels[i][j] + c);
        GT_UNROLL for (int j = 0; j < kIn; ++j) squares.take(i / 2 * 3 + j / 2, d[j]);
        transform_inputs(d);
        GT_UNROLL for (int j = 0; j < kIn; ++j) across[i][j] = d[j];
      }
      for (int j = 0; j < kIn; ++j) {
        GT_UNROLL for (int i = 0; i < kIn; ++i) d[i] = across[i][j];
        transform_inputs(d);
        GT_UNROLL for (int i = 0; i < kIn; ++i)
            store(to + i * next_row + j * kGroup * kLanes, d[i]);
      }
    }
    const float floor = squares.largest() / kInputRange;
    tiles.direct[tile] = false;
    GT_UNROLL for (int part = 0; part < 9; ++part) {
      if (squares.is_below(part, floor) && !patch.is_padding(part / 3 * 2, part % 3 * 2))
        tiles.direct[tile] = true;
    }
  }
}

// Three vectors of filters for each channel: one row of the weights, once they are transformed
// down.
struct WeightRow {
  const float* data;
  int64_t tap_stride, channel_stride;
};

WeightRow transform_down(const float* strip, int64_t channels, int y, float* to) {
  if (y == 0 || y == kIn - 1) return {strip + (y ? 6 * kStrip : 0), kStrip, 9 * kStrip};
  constexpr float kPoints[] = {0, 1, -1, 2, -2};
  const Vec point = splat(kPoints[y]);
  for (int64_t c = 0; c < channels; ++c, strip += 9 * kStrip) {
    GT_UNROLL for (int x = 0; x < 3; ++x) {
      const float* g = strip + x * kStrip;
      store(to + (c * 3 + x) * kLanes,
            fma(fma(load(g + 6 * kStrip), point, load(g + 3 * kStrip)), point, load(g)));
    }
  }
  return {to, kLanes, 3 * kLanes};
}

template <int Count>
GT_NOINLINE void multiply_row(const float* inputs, WeightRow weights, int64_t vectors, float* sums,
                              bool accumulate, Prefetcher& ahead) {
  Vec sum[Count][kIn] = {};
  const float* g = weights.data;
  for (int64_t v = 0; v < vectors; ++v, inputs += kChunk) {
    ahead.advance();
    for (const float* d = inputs; d < inputs + kLanes; ++d, g += weights.channel_stride) {
      const auto add = [&](int x, Vec u) __attribute__((always_inline)) {
        GT_UNROLL for (int t = 0; t < Count; ++t) sum[t][x] =
            fma(splat(d[(x * kGroup + t) * kLanes]), u, sum[t][x]);
      };
      const Vec g0 = in_register(load(g)), g1 = in_register(load(g + weights.tap_stride));
      const Vec g2 = in_register(load(g + 2 * weights.tap_stride));
      add(0, g0);
      add(5, g2);
      const Vec even1 = g0 + g2, even2 = fma(splat(4), g2, g0), twice = g1 + g1;
      add(1, even1 + g1);
      add(2, even1 - g1);
      add(3, even2 + twice);
      add(4, even2 - twice);
    }
  }
  GT_UNROLL for (int t = 0; t < Count; ++t) {
    Vec out[kOut];
    transform_outputs(sum[t], out);
    GT_UNROLL for (int x = 0; x < kOut; ++x) {
      float* const to = sums + t * kSums + x * kLanes;
      store(to, accumulate ? load(to) + out[x] : out[x]);
    }
  }
}

// Adds what some channels contribute to one vector of filters.
void multiply_channels(const Tiles& tiles, int64_t count, Range channels, const float* strip,
                       Prefetcher& ahead) {
  alignas(64) float spare[kMaxChannels * 3 * kLanes];
  for (int y = 0; y < kIn; ++y) {
    const WeightRow weights = transform_down(strip, channels.size(), y, spare);
    for (int64_t tile = 0; tile < count;) {
      const bool whole = tile + kGroup <= count;
      (whole ? multiply_row<kGroup>
             : multiply_row<1>)(tiles.inputs_of(tile, y) + channels.begin / kLanes * kChunk,
                                weights, channels.size() / kLanes,
                                tiles.sums + tile * kSums + y * kOut * kLanes, channels.begin > 0,
                                ahead);
      tile += whole ? kGroup : 1;
    }
  }
}

// Takes the channels a few at a time, so that their weights stay in the nearest cache for all six
// rows.
void multiply_filters(const Tiles& tiles, int64_t count, Range cols, Range next_cols) {
  const Conv& conv = tiles.conv;
  const Product product = {{}, weights_of(conv, 0), nullptr, 0, 0, 0, conv.depth()};
  const Range all = {0, conv.in.channels};
  const int64_t step = tiles.count() <= 2 * kGroup ? kMaxChannels / 2 : kMaxChannels,
                calls = ceil_div(count, kGroup) * kIn * step / kLanes;
  const auto taps = [](Range channels) { return Range{9 * channels.begin, 9 * channels.end}; };
  for (int64_t c = 0; c < all.end; c += step) {
    const Range channels = all.piece(c, step);
    const bool last = channels.end == all.end;
    Prefetcher ahead = prefetcher(product, taps(all.piece(last ? 0 : channels.end, step)),
                                  last ? next_cols : cols, calls);
    multiply_channels(tiles, count, channels, strips_of(product, false, taps(channels), cols).data,
                      ahead);
  }
}

// Returns a vector that is finite only if all that was stored is.
Vec store_tiles(const Tiles& tiles, Range block, int64_t col) {
  const Conv& conv = tiles.conv;
  const int lanes = lanes_for(conv.filters - col);
  const int64_t next_pixel = conv.filters, next_row = conv.window.x.outputs * next_pixel;
  Vec total = {};
  Position at = tiles.position(block.begin);
  for (int64_t tile = 0; tile < block.size(); ++tile, at.advance()) {
    float* to = conv.out + tiles.pixel(at, 0) * next_pixel + col;
    const int height = tiles.height(at), width = tiles.width(at);
    for (int x = 0; x < width; ++x, to += next_pixel) {
      Vec m[kIn], out[kOut];
      GT_UNROLL for (int y = 0; y < kIn; ++y) m[y] =
          load(tiles.sums + tile * kSums + (y * kOut + x) * kLanes);
      transform_outputs(m, out);
      total += (out[0] + out[1]) + (out[2] + out[3]);
      GT_UNROLL for (int y = 0; y < kOut; ++y) {
        if (y < height) store(to + y * next_row, out[y], lanes);
      }
    }
  }
  return total;
}

// Finds the outliers that only the weights reveal, as in a channel of small values beside one of
// large values. The parts compared are the corners, whose windows cover the tile between them.
void mark_wide_outputs(const Tiles& tiles, Range block, Range cols) {
  const Conv& conv = tiles.conv;
  if (cols.size() < kStrip) return;  // a few filters may all be near 0 by chance
  Position at = tiles.position(block.begin);
  for (int64_t tile = 0; tile < block.size(); ++tile, at.advance()) {
    const int64_t top = tiles.pixel(at, 0), bottom = tiles.pixel(at, tiles.height(at) - 1),
                  right = tiles.width(at) - 1;
    const int64_t corners[] = {top, top + right, bottom, bottom + right};
    Peaks<4> peaks;
    for (int64_t col = cols.begin; col + kLanes <= cols.end; col += kLanes) {
      GT_UNROLL for (int part = 0; part < 4; ++part)
          peaks.take(part, load(conv.out + corners[part] * conv.filters + col));
    }
    const float floor = peaks.largest() / kOutputRange;
    GT_UNROLL for (int part = 0; part < 4; ++part) tiles.direct[tile] |=
        peaks.is_below(part, floor);
  }
}

int64_t count_direct(const Tiles& tiles, Range block) {
  int64_t count = 0;
  for (int64_t tile = 0; tile < block.size(); ++tile) count += tiles.direct[tile];
  return count;
}

// Calls visit(position) for each tile that is marked.
template <class Visit>
void each_direct(const Tiles& tiles, Range block, Visit visit) {
  Position at = tiles.position(block.begin);
  for (int64_t tile = 0; tile < block.size(); ++tile, at.advance()) {
    if (tiles.direct[tile]) visit(at);
  }
}

// Convolves the marked tiles as one batch of small images, which take the place of the transformed
// inputs.
void convolve_directly(const Tiles& tiles, Range block, Range cols) {
  const Conv& conv = tiles.conv;
  const int64_t channels = conv.in.channels, filters = conv.filters,
                pixels = count_direct(tiles, block) * kOut * kOut;
  if (pixels == 0) return;
  const float* const zeros = zero_pixel(channels);
  float* to = tiles.inputs;
  each_direct(tiles, block, [&](const Position& at) {
    const Patch patch(conv, at, zeros);
    for (int i = 0; i < kIn * kIn; ++i, to += channels)
      copy(to, patch.pixels[i / kIn][i % kIn], channels);
  });

  // The order of the sums depends on the size of the batch, so that is given as if all tiles were
  // in it.
  const Image images = {tiles.inputs,   tiles.count(), channels, kIn, kIn, kIn * kIn * channels, 1,
                        kIn * channels, channels};
  const Axis axis = {3, 1, 0, 1, kOut};
  float* results = scratch(kWeightSlot, pixels * filters);
  convolve({images, {axis, axis}, conv.weights, conv.packed, results, filters, 1}, {0, pixels},
           cols, Epilogue());

  each_direct(tiles, block, [&](const Position& at) {
    for (int y = 0; y < tiles.height(at); ++y) {
      copy_matrix(conv.out + tiles.pixel(at, y) * filters + cols.begin, filters,
                  {results + y * kOut * filters + cols.begin, filters, 1}, tiles.width(at),
                  cols.size());
    }
    results += kOut * kOut * filters;
  });
}

void convolve_transformed(const Tiles& tiles, Range block, Range cols) {
  Vec total = {};
  for (int64_t col = cols.begin; col < cols.end; col += kLanes) {
    multiply_filters(tiles, block.size(), cols.piece(col, kLanes),
                     cols.piece(col + kLanes, kLanes));
    total += store_tiles(tiles, block, col);
  }
  mark_wide_outputs(tiles, block, cols);
  // The transforms spread a NaN or an infinity over a whole tile.
  if (any(total * 0 != 0)) __builtin_memset(tiles.direct, true, block.size());
}

void apply_epilogue(const Tiles& tiles, Range block, Range cols, const Epilogue& epilogue) {
  const Conv& conv = tiles.conv;
  for (int64_t tile = block.begin; tile < block.end;) {
    const Position at = tiles.position(tile);
    const int64_t run = least(block.end - tile, tiles.across - at.x);
    const int64_t width = least(run * kOut, conv.window.x.outputs - at.x * kOut);
    for (int y = 0; y < tiles.height(at); ++y) {
      epilogue(conv.out, conv.filters, {tiles.pixel(at, y), tiles.pixel(at, y) + width}, cols);
    }
    tile += run;
  }
}

void convolve_tiles(const Tiles& tiles, Range block, Range cols, const Epilogue& epilogue) {
  load_tiles(tiles, block);
  if (count_direct(tiles, block) < block.size()) convolve_transformed(tiles, block, cols);
  convolve_directly(tiles, block, cols);
  apply_epilogue(tiles, block, cols, epilogue);
}

}  // namespace

void winograd_conv(const Conv& conv, const Epilogue& epilogue, int thread, int threads) {
  const int64_t down = ceil_div(conv.window.y.outputs, kOut),
                across = ceil_div(conv.window.x.outputs, kOut);
  const int64_t count = conv.in.batch * down * across, channels = conv.in.channels;
  // The transforms do not pay where the tiles are mostly empty.
  if (conv.pixels() < 6 * count + 8) return gt::conv(conv, epilogue, thread, threads);
  const Portion own =
      share_grid(ceil_div(count, kGroup), kGroup, conv.filters, thread, threads, 4, 8);
  const Range all = Range{0, count}.piece(own.rows.begin * kGroup, own.rows.size() * kGroup);
  if (all.empty() || own.cols.empty()) return;
  const int64_t step =
      round_up(even_block(all.size(), most(16, kInputFloats / (kIn * kIn * channels))), kGroup);
  const int64_t inputs = step * kIn * kIn * channels;
  float* const memory = scratch(kOutputSlot, inputs + step * kSums + step);
  bool* const direct = reinterpret_cast<bool*>(memory + inputs + step * kSums);
  const Tiles tiles = {conv, down, across, channels / kLanes, memory, memory + inputs, direct};
  checking_weights(conv, epilogue, [&](const Epilogue& watchful) {
    for (int64_t tile = all.begin; tile < all.end; tile += step) {
      convolve_tiles(tiles, all.piece(tile, step), own.cols, watchful);
    }
  });
}

}  // namespace gt
