#include "gemm_integer.h"

#include "panel_product.h"

namespace gt {
namespace {

// A prepared row is its signed bytes, and then one of these for each group.
struct GroupSum {
  int32_t start;  // of a sum of products: it takes back what the weights' bias adds
  float total;    // of the group's bytes
};
constexpr int64_t kByteRowBytes = kBlockDepth + kBlockDepth / 8 * sizeof(GroupSum) + 64;

GT_INLINE const GroupSum& group_sum(const char* x, int row, int64_t group) {
  return reinterpret_cast<const GroupSum*>(x + row * kByteRowBytes + kBlockDepth)[group];
}

// Adds the products of `count` bytes of each row.
template <bool kVnni, int Bits, int Rows, int Vectors>
GT_INLINE void add_products(IVec (&sums)[Rows][Vectors], const char* x, int64_t count,
                            Cursor<Rows>& w) {
  const char* const end = x + count;
  do {
    GT_UNROLL for (int half = 0; half < 8 / Bits; ++half, x += 4) {
      Cells weights[Vectors];
      GT_UNROLL for (int v = 0; v < Vectors; ++v) weights[v] =
          Bits == 8 ? w[v] : w[v] >> 4 * half & 0x0f0f0f0f;
      Sums<Rows, Vectors>::each([&](int r, int v) GT_LAMBDA {
        sums[r][v] =
            add_quads<kVnni, Bits>(sums[r][v], weights[v], splat_cell(x + r * kByteRowBytes));
      });
    }
    w.next();
  } while (x < end);
}

template <bool kVnni>
struct ExactTiles {
  static constexpr int64_t kRowBytes = kByteRowBytes;
  // Without VNNI, the products need registers too.
  static constexpr int kTall = kVnni ? kTileSums / 2 : kRegisters / 4;

  template <int Rows>
  static GT_NOINLINE void run(Tile& t) {
    constexpr int kVectors = tile_vectors(Rows, 2 * kTall);
    for (int first = 0; first < kPanelVectors; first += kVectors) {
      Sums<Rows, kVectors> c(t, first);
      IVec sums[Rows][kVectors];
      c.each([&](int r, int v)
                 GT_LAMBDA { sums[r][v] = (IVec)c.of[r][v] + group_sum(t.x, r, 0).start; });
      Cursor<Rows> w(t, first);
      add_products<kVnni, 8>(sums, t.x, t.depth, w);
      c.each([&](int r, int v) GT_LAMBDA { c.of[r][v] = (Vec)sums[r][v]; });
      c.save(t, first);
      if (first + kVectors == kPanelVectors) t.w.ahead = w.ahead;
    }
  }
};

template <bool kVnni, int Bits>
struct ScaledTiles {
  static constexpr int64_t kRowBytes = kByteRowBytes;
  static constexpr int kTall = kRegisters == 32 ? 6 : 4;

  template <int Rows>
  static GT_NOINLINE void run(Tile& t, const Panels& panels) {
    constexpr int kVectors = tile_vectors(Rows, 2 * kTall);
    const int64_t size = panels.group, groups = t.depth >> __builtin_ctz(size);
    const bool has_zeros = panels.encoding.has_zeros;
    const char* const x = t.x;
    for (int first = 0; first < kPanelVectors; first += kVectors) {
      Sums<Rows, kVectors> c(t, first);
      Cursor<Rows> w(t, first);
      for (int64_t group = 0; group < groups; ++group) {
        IVec sums[Rows][kVectors];
        c.each([&](int r, int v) GT_LAMBDA { sums[r][v] = group_sum(x, r, group).start - IVec{}; });
        add_products<kVnni, Bits>(sums, x + group * size, size, w);
        const Cursor<Rows> scales = w;
        w.next();
        if (has_zeros) {
          c.each([&](int r, int v) GT_LAMBDA {
            const Vec total = splat(group_sum(x, r, group).total);
            const Vec sum = each_as<float>(sums[r][v]) - (Vec)w[v] * total;
            c.of[r][v] = fma(sum, (Vec)scales[v], c.of[r][v]);
          });
          w.next();
        } else {
          c.each([&](int r, int v) GT_LAMBDA {
            c.of[r][v] = fma(each_as<float>(sums[r][v]), (Vec)scales[v], c.of[r][v]);
          });
        }
      }
      c.save(t, first);
      if (first + kVectors == kPanelVectors) t.w.ahead = w.ahead;
    }
  }
};

// If X has zero points, or is unsigned and so must be shifted, their effect follows from the sums
// of the weights' columns. Unless the panels hold those, a leading row of ones gives them.
template <bool kVnni>
struct Bytes {
  using Exact = ExactTiles<kVnni>;
  template <int Bits>
  using Scaled = ScaledTiles<kVnni, Bits>;
  static constexpr int64_t kRowBytes = kByteRowBytes;
  const NarrowProduct& p;
  const Panels& panels;
  const int shift;
  const int64_t leading_rows;

  Bytes(const NarrowProduct& p, const Panels& panels)
      : p(p),
        panels(panels),
        shift(p.x.kind == Kind::kUInt8 ? 128 : 0),
        leading_rows((shift || p.x.zeros.data) && !panels.has_column_sums()) {}

  int tile_rows() const { return p.group ? Scaled<8>::kTall : Exact::kTall; }

  void prepare(char* to, int64_t row, Range ks) const {
    const int64_t count = least(ks.end, p.k) - ks.begin;
    if (row < 0) {
      __builtin_memset(to, 1, count);
    } else {
      const char* const from = p.x.at(row, ks.begin);
      for (int64_t i = 0; i < count; i += sizeof(Cells))
        store_cells(to + i, load_cells(from + i, count - i) ^ shift * 0x01010101u);
    }
    if (count < ks.size()) __builtin_memset(to + count, 0, ks.size() - count);
    sum_groups(to, ks.size());
  }

  void begin(Tile&) const {}

  void multiply(Tile& t, int64_t rows) const {
    if (!p.group) return in_tiles<Exact, Exact::kTall>(t, rows);
    if (panels.encoding.kind == Kind::kInt4)
      return in_tiles<Scaled<4>, Scaled<4>::kTall>(t, rows, panels);
    in_tiles<Scaled<8>, Scaled<8>::kTall>(t, rows, panels);
  }

  bool finish(float* c, const float* column_sums, Range rows, int64_t cols) const {
    if (!p.group && !shift) return true;
    Vec check = {};
    for (int col = 0; col < cols; col += kLanes) {
      const Vec weights = load(column_sums + col);
      Vec seen = {};
      float* at = c + col;
      for (int64_t row = rows.begin; row < rows.end; ++row, at += kPanelCols) {
        if (!p.group) {
          store(at, (Vec)((Cells)load(at) + (Cells)weights * 128));
          continue;
        }
        const float zero = (p.x.zeros.data ? *p.x.zeros.from(row, 0).data : 0) - shift;
        const Vec result = (load(at) - weights * zero) * *p.x.scales.from(row, 0).data;
        store(at, result);
        seen += result * 0;
      }
      check += iota() < lanes_for(cols - col) ? seen : Vec{};
    }
    return !any(check != 0);
  }

 private:
  void sum_groups(char* row, int64_t count) const {
    const int64_t size = p.group ? p.group : count;
    auto* to = reinterpret_cast<GroupSum*>(row + kBlockDepth);
    for (const char* group = row; group < row + count; group += size) {
      IVec sums = {};
      for (int64_t i = 0; i < size; i += sizeof(Cells))
        sums = add_quads<kVnni, 1>(sums, Cells{} + 0x01010101, load_cells(group + i, size - i));
      const float total = reduce_sum(each_as<float>(sums));
      *to++ = {-panels.encoding.bias * int32_t(total), total};
    }
  }
};

}  // namespace

bool gemm_integer(const NarrowProduct& p, const Epilogue& epilogue, int thread, int threads) {
#if GT_AVX512 || GT_AVX2
  if (extensions().vnni) return multiply_panels<Bytes<true>>(p, epilogue, thread, threads);
#endif
  return multiply_panels<Bytes<false>>(p, epilogue, thread, threads);
}

}  // namespace gt
