// Weights narrower than float32, as the kernels read them: in panels of 32 columns.
//
// A panel is a sequence of steps. A step has a 32-bit cell for each column, which holds the next
// few elements along k. Integers are stored unsigned, with a bias added. If they have scales, the
// steps of each group are followed by its scales, and then by its zero points if it has any, as
// floats. Frozen weights are packed so by ops/panels.py, and others here, a block at a time. A
// frozen panel with scales ends with the sum of each column's dequantised weights.
#pragma once

#include "dots.h"
#include "work.h"

namespace gt {

constexpr int kPanelCols = 32, kPanelVectors = kPanelCols / kLanes, kStepBytes = 4 * kPanelCols;
constexpr int64_t kBlockDepth = 1024;

enum class Kind : int32_t { kFloat32, kBFloat16, kFloat16, kInt8, kUInt8, kInt4 };

constexpr int bits_of(Kind kind) {
  if (kind == Kind::kFloat32) return 32;
  if (kind == Kind::kBFloat16 || kind == Kind::kFloat16) return 16;
  return kind == Kind::kInt4 ? 4 : 8;
}

constexpr Kind kind_of(const float*) { return Kind::kFloat32; }
constexpr Kind kind_of(const BFloat16*) { return Kind::kBFloat16; }
constexpr Kind kind_of(const Float16*) { return Kind::kFloat16; }
constexpr Kind kind_of(const int8_t*) { return Kind::kInt8; }
constexpr Kind kind_of(const uint8_t*) { return Kind::kUInt8; }

// One side of a product. Its lines are the rows of the left side, or the columns of the right.
// Element (line, k) stands for (value - zeros[line, k / group]) * scales[line, k / group].
struct Factor {
  template <class T>
  Factor(const T* values, int64_t batch_stride, int64_t line_stride, int64_t k_stride,
         Matrix scales, Matrix zeros)
      : data(reinterpret_cast<const char*>(values)),
        kind(kind_of(values)),
        batch_bytes(batch_stride * sizeof(T)),
        line_bytes(line_stride * sizeof(T)),
        k_bytes(k_stride * sizeof(T)),
        scales(scales),
        zeros(zeros) {}

  const char* at(int64_t line, int64_t k) const { return data + line * line_bytes + k * k_bytes; }

  const char* data;
  Kind kind;
  int64_t batch_bytes, line_bytes, k_bytes;
  Matrix scales, zeros;  // with null data where there are none
};

struct Patches;

// C[batch] = X[batch] W[batch]. X is adjacent along k, and W along k or along its columns.
struct NarrowProduct {
  Factor x, w;
  bool packed;    // w.data is then an Encoding and the panels, and the rest of w is unused
  int64_t group;  // of W's scales: a power of two from 8 to 128, or 0 if it has none
  void* c;        // dense; null if the epilogue stores all that is needed
  int64_t batches, m, n, k;
  const Patches* patches = nullptr;  // if X is the windows of the image at x.data
};

struct Encoding {
  Kind kind;  // kInt8 for bytes of either sign
  int32_t bias, has_zeros;
};
constexpr int kEncodingBytes = 64;

struct PanelBlock {
  const char* data;
  // Weights that will be needed soon. Tiles fetch `pace` more bytes for each step that they read.
  const char* ahead;
  int64_t pace;
};

// How far ahead weights are fetched that only one tile reads.
constexpr int64_t kStreamLead = 4096;

class Panels {
 public:
  explicit Panels(const NarrowProduct& p);

  // Of this much of a panel's depth.
  int64_t bytes(int64_t count) const {
    const int64_t steps = count * bits_of(encoding.kind) / 32;
    return steps * kStepBytes + (group ? count / group * trailer_bytes() : 0);
  }
  int64_t trailer_bytes() const { return kStepBytes * (1 + encoding.has_zeros); }

  // A part of the panel that starts at `col`, which this many tiles will read. It lasts until the
  // next call.
  PanelBlock block(int64_t col, Range ks, int64_t tiles) const {
    if (!p_.packed) return pack(col, ks, tiles);
    const char* const data = start(col) + bytes(ks.begin);
    return {data, data + (tiles == 1 ? kStreamLead : bytes(ks.size())),
            ceil_div(kStepBytes, tiles)};
  }

  bool has_column_sums() const { return p_.packed && group; }
  const float* column_sums(int64_t col) const {
    return reinterpret_cast<const float*>(start(col + kPanelCols) - kStepBytes);
  }

  Encoding encoding;
  int64_t group, depth;  // which is padded to whole cells and groups

 private:
  PanelBlock pack(int64_t col, Range ks, int64_t tiles) const;
  const char* start(int64_t col) const {
    return p_.w.data + kEncodingBytes + col / kPanelCols * panel_bytes_;
  }

  const NarrowProduct& p_;
  int64_t panel_bytes_;
};

}  // namespace gt
