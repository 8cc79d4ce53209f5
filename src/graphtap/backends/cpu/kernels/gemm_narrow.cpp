#include "gemm_narrow.h"

#include "panel_product.h"

namespace gt {
namespace {

constexpr int kTallTile = kTileSums / 2;
// Up to this many rows, weights are decoded in registers. For more, a block is decoded only once.
constexpr int kFewRows = 4;

// Turns the cells of a panel into the floats that they stand for, one group after another.
template <Kind kKind, bool kScaled, int Vectors>
class Decoder {
 public:
  static constexpr int kBits = bits_of(kKind), kParts = 32 / kBits;

  GT_INLINE explicit Decoder(const Panels& panels) : panels_(panels) {
    GT_UNROLL for (int v = 0; v < Vectors; ++v) zero_[v] = splat(kMagic + panels.encoding.bias);
  }

  // Calls visit(k) with the cursor at each step.
  template <int Rows, class Visit>
  GT_INLINE void each_step(Cursor<Rows>& w, int64_t depth, Visit visit) {
    const int64_t group = kScaled ? panels_.group : depth;
    for (int64_t k = 0; k < depth;) {
      if constexpr (kScaled) read_trailer(w.at + group / kParts * kStepBytes);
      for (const int64_t end = k + group; k < end; k += kParts, w.next()) visit(k);
      if constexpr (kScaled) w.next();
      if (kScaled && panels_.encoding.has_zeros) w.next();
    }
  }

  GT_INLINE Vec operator()(Cells cells, int part, int v) const {
    if constexpr (kKind == Kind::kFloat32) {
      return (Vec)cells;
    } else if constexpr (kKind == Kind::kBFloat16) {
      return (Vec)(part ? cells & 0xffff0000 : cells << 16);
    } else if constexpr (kKind == Kind::kFloat16) {
      return Format<Float16>::decode(each_as<uint16_t>(cells >> 16 * part));
    } else {
      const Cells field = cells >> (part % 4 * 8 + part / 4 * 4) & ((1 << kBits) - 1);
      const Vec value = (Vec)(field | (Cells)splat(kMagic)) - zero_[v];
      return kScaled ? value * scale_[v] : value;
    }
  }

 private:
  // A small integer in the lowest bits of this float is added to it.
  static constexpr float kMagic = 1 << 23;

  GT_INLINE void read_trailer(const char* trailer) {
    GT_UNROLL for (int v = 0; v < Vectors; ++v, trailer += sizeof(Vec)) {
      scale_[v] = (Vec)load_cells(trailer);
      if (panels_.encoding.has_zeros)
        zero_[v] = (Vec)load_cells(trailer + kStepBytes) + (kMagic + panels_.encoding.bias);
    }
  }

  const Panels& panels_;
  Vec scale_[Vectors] = {}, zero_[Vectors];
};

// Calls Job<kind, is scaled>::start(arguments...) for the panels' encoding.
template <template <Kind, bool> class Job, class... Arguments>
GT_INLINE void dispatch(const Panels& panels, Arguments&&... arguments) {
  const Kind kind = panels.encoding.kind;
  if (kind == Kind::kBFloat16) return Job<Kind::kBFloat16, false>::start(panels, arguments...);
  if (kind == Kind::kFloat16) return Job<Kind::kFloat16, false>::start(panels, arguments...);
  if (kind == Kind::kInt4) return Job<Kind::kInt4, true>::start(panels, arguments...);
  if (panels.group) return Job<Kind::kInt8, true>::start(panels, arguments...);
  Job<Kind::kInt8, false>::start(panels, arguments...);
}

constexpr int64_t kFloatRowBytes = 4 * kBlockDepth + 64;

template <Kind kKind, bool kScaled>
struct FloatTiles {
  static constexpr int64_t kRowBytes = kFloatRowBytes;

  static void start(const Panels& panels, Tile& t, int64_t rows) {
    in_tiles<FloatTiles, kKind == Kind::kFloat32 ? kTallTile : 2>(t, rows, panels);
  }

  template <int Rows>
  static GT_NOINLINE void run(Tile& t, const Panels& panels) {
    // Odd parts of a cell have sums of their own, or few rows would wait for each addition.
    constexpr bool kSplit = kKind != Kind::kFloat32;
    constexpr int kVectors = tile_vectors(Rows, kSplit ? kTileSums / 3 : kTileSums);
    for (int first = 0; first < kPanelVectors; first += kVectors) {
      Decoder<kKind, kScaled, kVectors> decode(panels);
      Sums<Rows, kVectors> sums(t, first);
      Vec odd[Rows][kVectors] = {};
      Cursor<Rows> w(t, first);
      const char* const x = t.x;
      decode.each_step(w, t.depth, [&](int64_t k) GT_LAMBDA {
        GT_UNROLL for (int part = 0; part < decode.kParts; ++part) {
          Vec weights[kVectors];
          GT_UNROLL for (int v = 0; v < kVectors; ++v) weights[v] = decode(w[v], part, v);
          sums.each([&](int r, int v) GT_LAMBDA {
            Vec& sum = part % 2 ? odd[r][v] : sums.of[r][v];
            sum = fma((Vec)splat_cell(x + r * kRowBytes + 4 * (k + part)), weights[v], sum);
          });
        }
      });
      if (kSplit) sums.each([&](int r, int v) GT_LAMBDA { sums.of[r][v] += odd[r][v]; });
      sums.save(t, first);
      if (first + kVectors == kPanelVectors) t.w.ahead = w.ahead;
    }
  }
};

// Replaces the tile's block by a copy in float32, or in pairs of bfloat16.
template <bool kToPairs>
struct Expansion {
  template <Kind kKind, bool kScaled>
  struct From {
    static GT_NOINLINE void start(const Panels& panels, Tile& t) {
      constexpr int kSize = kToPairs ? 2 : 4;
      char* const copy = scratch<char>(kWeightSlot, t.depth * kPanelCols * kSize);
      Decoder<kKind, kScaled, kPanelVectors> decode(panels);
      Tile source = t;
      source.w.pace = 0;
      Cursor<kTallTile> w(source, 0);
      decode.each_step(w, t.depth, [&](int64_t k) GT_LAMBDA {
        GT_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          const Cells cells = w[v];
          const auto rounded = [&](int part) GT_LAMBDA {
            return (Cells)(kScaled ? round_bfloat16(decode(cells, part, v))
                                   : decode(cells, part, v));
          };
          GT_UNROLL for (int part = 0; part < decode.kParts; part += 4 / kSize) {
            store_cells(copy + (k + part) * kPanelCols * kSize + v * sizeof(Vec),
                        kToPairs ? rounded(part) >> 16 | (rounded(part + 1) & 0xffff0000)
                                 : (Cells)decode(cells, part, v));
          }
        }
      });
      t.w.data = copy;
      t.w.pace = ceil_div(t.w.pace * panels.bytes(t.depth), t.depth * kPanelCols * kSize);
    }
  };
};

template <class T>
void widen(float* to, const char* from, int64_t count, int64_t padded) {
  for (int64_t k = 0; k < padded; k += kLanes) {
    const int lanes = lanes_for(count - k);
    store(to + k, lanes ? read<kLanes>(reinterpret_cast<const T*>(from) + k, 1, lanes) : Vec{});
  }
}

// Of 16-bit floats, with zeros after the row's end.
void copy_row(char* to, const NarrowProduct& p, int64_t row, Range ks) {
  const int64_t count = least(ks.end, p.k) - ks.begin;
  if (!p.patches) return copy_cells(to, p.x.at(row, ks.begin), 2 * count, 2 * ks.size());
  p.patches->copy(to, p.x.data, row, ks.piece(ks.begin, count));
  store_cells(to + 2 * count, Cells{});
}

struct Floats {
  static constexpr int64_t kRowBytes = kFloatRowBytes, leading_rows = 0;
  const NarrowProduct& p;
  const Panels& panels;

  Floats(const NarrowProduct& p, const Panels& panels) : p(p), panels(panels) {}
  int tile_rows() const { return p.m <= kFewRows ? kFewRows : kTallTile; }
  bool finish(float*, const float*, Range, int64_t) const { return true; }

  void prepare(char* to, int64_t row, Range ks) const {
    const auto convert = p.x.kind == Kind::kFloat32    ? widen<float>
                         : p.x.kind == Kind::kBFloat16 ? widen<BFloat16>
                                                       : widen<Float16>;
    alignas(64) char patch[2 * kBlockDepth + sizeof(Cells)];
    if (p.patches) copy_row(patch, p, row, ks);
    const char* const from = p.patches ? patch : p.x.at(row, ks.begin);
    convert(reinterpret_cast<float*>(to), from, least(ks.end, p.k) - ks.begin, ks.size());
  }

  void begin(Tile& t) const {
    if (p.m > kFewRows) dispatch<Expansion<false>::From>(panels, t);
  }

  void multiply(Tile& t, int64_t rows) const {
    if (p.m <= kFewRows) return dispatch<FloatTiles>(panels, t, rows);
    FloatTiles<Kind::kFloat32, false>::start(panels, t, rows);
  }
};

#if GT_AVX512
struct Pairs : Floats {
  static constexpr int64_t kRowBytes = 2 * kBlockDepth + 64;

  using Floats::Floats;
  int tile_rows() const { return kTallTile; }

  void prepare(char* to, int64_t row, Range ks) const { copy_row(to, p, row, ks); }

  void begin(Tile& t) const {
    if (panels.encoding.kind != Kind::kBFloat16) dispatch<Expansion<true>::From>(panels, t);
  }

  void multiply(Tile& t, int64_t rows) const { in_tiles<Pairs, kTallTile>(t, rows); }

  template <int Rows>
  static GT_NOINLINE void run(Tile& t) {
    Sums<Rows, kPanelVectors> sums(t, 0);
    Cursor<Rows> w(t, 0);
    for (const char *x = t.x, *end = x + 2 * t.depth; x < end; x += 4, w.next()) {
      sums.each([&](int r, int v) GT_LAMBDA {
        sums.of[r][v] = add_pairs(sums.of[r][v], w[v], splat_cell(x + r * kRowBytes));
      });
    }
    sums.save(t, 0);
    t.w.ahead = w.ahead;
  }
};
#endif

}  // namespace

void gemm_narrow(const NarrowProduct& p, const Epilogue& epilogue, int thread, int threads) {
#if GT_AVX512
  if (p.x.kind == Kind::kBFloat16 && p.m > kFewRows && extensions().bf16) {
    multiply_panels<Pairs>(p, epilogue, thread, threads);
    return;
  }
#endif
  multiply_panels<Floats>(p, epilogue, thread, threads);
}

bool conv_narrow(NarrowProduct p, const Patches& patches, const Epilogue& epilogue, int thread,
                 int threads) {
  bool is_suspect = false;
  p.patches = &patches;
  gemm_narrow(p, epilogue.watching(&is_suspect), thread, threads);
  return !is_suspect || !patches.window.pads(patches.height, patches.width);
}

}  // namespace gt
