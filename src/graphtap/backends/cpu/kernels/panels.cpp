#include "panels.h"

namespace gt {
namespace {

Encoding encoding_of(const NarrowProduct& p) {
  if (p.packed) return *reinterpret_cast<const Encoding*>(p.w.data);
  const Kind kind = p.w.kind;
  return {kind == Kind::kUInt8 ? Kind::kInt8 : kind, kind == Kind::kInt8 ? 128 : 0,
          p.w.zeros.data != nullptr};
}

// Where a block's steps go.
struct Steps {
  char* start;
  int64_t count, trailer_bytes;
  int group_shift;  // log2 of the steps in a group
  uint32_t flip;    // adds the bias to each byte

  void put(int64_t step, int col, Cells cells) const {
    char* to = start + step * kStepBytes + (step >> group_shift) * trailer_bytes;
    store_cells(to + 4 * col, cells ^ flip);
  }
};

// Cells already lie together, so squares of them are transposed. Up to a square is written too
// many.
GT_NOINLINE void pack_columns(Steps to, const char* from, int64_t stride, int64_t cols,
                              int64_t bytes, const char*& ahead, int64_t pace) {
  const char* next = ahead;
  for (int col = 0; col < kPanelCols; col += kLanes) {
    for (int64_t step = 0; step < to.count; step += kLanes) {
      const char* source = from + col * stride + 4 * step;
      const int64_t left = bytes - 4 * step;
      Vec v[kLanes];
      if (col + kLanes <= cols && left >= int64_t(sizeof(Vec))) {
        GT_UNROLL for (int i = 0; i < kLanes; ++i, source += stride) {
          v[i] = (Vec)load_cells(source);
          if (i % (16 / kLanes) == 0) __builtin_prefetch(next, 0, 2);
          next += pace;
        }
      } else {
        Vec edge[kLanes];
        for (int i = 0; i < kLanes; ++i)
          edge[i] = (Vec)load_cells(source + i * stride, col + i < cols ? left : 0);
        GT_UNROLL for (int i = 0; i < kLanes; ++i) v[i] = edge[i];
      }
      transpose(v);
      GT_UNROLL for (int i = 0; i < kLanes; ++i) to.put(step + i, col, (Cells)v[i]);
    }
  }
  ahead = next;
}

// The rows that share a cell are interleaved.
template <class T>
GT_NOINLINE void pack_rows(Steps to, const char* from, int64_t stride, int64_t cols, int64_t rows) {
  constexpr int kParts = 4 / sizeof(T);
  for (int64_t step = 0; step < to.count; ++step) {
    GT_UNROLL for (int col = 0; col < kPanelCols; col += kLanes) {
      const int lanes = lanes_for(cols - col);
      Cells cells = {};
      GT_UNROLL for (int part = 0; part < kParts; ++part) {
        const int64_t row = step * kParts + part;
        if (row >= rows || !lanes) continue;
        const T* source = reinterpret_cast<const T*>(from + row * stride) + col;
        if (col == 0) __builtin_prefetch(source + 2 * kPanelCols, 0, 2);
        cells |= each_as<uint32_t>(read<kLanes>(source, 1, lanes)) << (part * 32 / kParts);
      }
      to.put(step, col, cells);
    }
  }
}

}  // namespace

Panels::Panels(const NarrowProduct& p)
    : encoding(encoding_of(p)),
      group(p.group),
      depth(round_up(most(p.k, 1), most(group, 8))),
      p_(p) {
  panel_bytes_ = bytes(depth) + (has_column_sums() ? kStepBytes : 0);
}

PanelBlock Panels::pack(int64_t col, Range ks, int64_t tiles) const {
  const Factor& w = p_.w;
  const int size = bits_of(encoding.kind) / 8;
  const int64_t cols = least(kPanelCols, p_.n - col), rows = least(ks.end, p_.k) - ks.begin;
  char* const start = scratch<char>(kPackedSlot, bytes(ks.size()) + 2 * kLanes * kStepBytes);
  const Steps steps = {start, ks.size() * size / 4, group ? trailer_bytes() : 0,
                       group ? __builtin_ctz(group * size / 4) : 0, encoding.bias * 0x01010101u};
  const char* const from = w.at(col, ks.begin);
  PanelBlock block = {start, start, 0};
  if (w.k_bytes == size) {
    // The next panel is fetched in the order of its memory: by this loop and one tile, or by many.
    const int64_t own = tiles == 1 ? kStepBytes * 3 / 4 : 0;
    block.ahead = w.at(col + kPanelCols, ks.begin * kPanelCols);
    block.pace = ceil_div(kStepBytes - own, tiles);
    pack_columns(steps, from, w.line_bytes, cols, rows * size, block.ahead, own / kPanelVectors);
  } else if (size == 2) {
    pack_rows<uint16_t>(steps, from, w.k_bytes, cols, rows);
  } else {
    pack_rows<uint8_t>(steps, from, w.k_bytes, cols, rows);
  }
  if (!group) return block;

  float* trailer = reinterpret_cast<float*>(start + bytes(group) - trailer_bytes());
  for (int which = 0; which <= encoding.has_zeros; ++which, trailer += kPanelCols) {
    const Matrix numbers = (which ? w.zeros : w.scales).from(col, ks.begin / group).transposed();
    copy_matrix(trailer, bytes(group) / 4, numbers, ks.size() / group, cols, true);
  }
  return block;
}

}  // namespace gt
