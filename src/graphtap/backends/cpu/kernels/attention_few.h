// Attention with too few queries to fill a vector, as when decoding. Its cost is that of reading
// the keys and values, so the heads that share those go through them together, and they may be of
// any floating-point format.
#pragma once

#include "attention_weights.h"
#include "vector.h"

namespace gt {
namespace few {

// A row is one query of one head. A pass over the keys and values serves up to kRows rows, of
// which kTile are in registers at a time, while a block of keys stays in the nearest cache.
constexpr int kRows = 16, kTile = kRegisters == 32 ? 4 : 2, kWide = 4;
constexpr int64_t kKeyBlock = 32, kKeysAhead = 16;

template <class T>
struct Cache {
  const T* data;
  int64_t stride;
  GT_INLINE Vec at(int64_t key, int64_t col, int lanes) const {
    prefetch(data + (key + kKeysAhead) * stride + col);
    return read<kLanes>(data + key * stride + col, 1, lanes);
  }
};

// Rows of floats in scratch memory, each a whole number of vectors long.
struct Rows {
  float* data;
  int64_t stride;
  float* operator[](int64_t row) const { return data + row * stride; }
  Rows from(int64_t row) const { return {data + row * stride, stride}; }
};

// scores[row][key] = q[row] . k[key]. It writes up to a vector beyond the last key.
template <int Count, class T>
void score(Rows scores, Rows q, Cache<T> k, Range keys, int64_t size) {
  for (int64_t key = keys.begin; key < keys.end; key += kWide) {
    Vec sums[Count][kWide] = {};
    for (int64_t col = 0; col < size; col += kLanes) {
      GT_UNROLL for (int i = 0; i < kWide; ++i) {
        const Vec x = k.at(least(key + i, keys.end - 1), col, lanes_for(size - col));
        GT_UNROLL for (int r = 0; r < Count; ++r) sums[r][i] = fma(load(q[r] + col), x, sums[r][i]);
      }
    }
    GT_UNROLL for (int r = 0; r < Count; ++r) store(scores[r] + key, sum_each<kWide>(sums[r]));
  }
}

// out[row] += weights[row][key] v[key]
template <int Count, class T>
void accumulate(Rows out, Rows weights, Cache<T> v, Range keys, int64_t size) {
  for (int64_t col = 0; col < size; col += kWide * kLanes) {
    Vec sums[Count][kWide] = {};
    for (int64_t key = keys.begin; key < keys.end; ++key) {
      GT_UNROLL for (int i = 0; i < kWide; ++i) {
        const Vec x = v.at(key, col + i * kLanes, lanes_for(size - col - i * kLanes));
        GT_UNROLL for (int r = 0; r < Count; ++r) {
          sums[r][i] = fma(splat(weights[r][key]), x, sums[r][i]);
        }
      }
    }
    GT_UNROLL for (int n = 0; n < Count * kWide; ++n) {
      float* const to = out[n / kWide] + col + n % kWide * kLanes;
      store(to, load(to) + sums[n / kWide][n % kWide]);
    }
  }
}

template <class T>
using Tile = void (*)(Rows, Rows, Cache<T>, Range, int64_t);
template <class T>
constexpr Tile<T> kScores[] = {score<1, T>, score<2, T>, score<least(3, kTile), T>,
                               score<kTile, T>};
template <class T>
constexpr Tile<T> kAccumulates[] = {accumulate<1, T>, accumulate<2, T>,
                                    accumulate<least(3, kTile), T>, accumulate<kTile, T>};

template <class T>
void sweep(const Tile<T>* tiles, Rows to, Rows from, Cache<T> cache, int64_t rows,
           const Attention& a) {
  for (int64_t key = 0; key < a.keys; key += kKeyBlock) {
    for (int64_t row = 0; row < rows; row += kTile) {
      const Range keys = Range{0, a.keys}.piece(key, kKeyBlock);
      tiles[least(rows - row, kTile) - 1](to.from(row), from.from(row), cache, keys, a.size);
    }
  }
}

// Softmax of one query's scores, in place, with the keys along the vectors.
inline void weigh(const Attention& a, const Matrix& mask, int64_t query, float* scores) {
  const int64_t seen = a.causal ? least(a.keys, query + 1) : a.keys;
  Vec peak = splat(-kInfinity), total = {};
  for (int64_t key = 0; key < a.keys; key += kLanes) {
    const int lanes = lanes_for(seen - key);
    Vec x = load(scores + key, lanes) * a.scale;
    if (a.mask.data) x += gather(mask.from(query, key).data, mask.col_stride, lanes);
    x = iota() < lanes ? x : splat(-kInfinity);
    store(scores + key, x);
    peak = higher(x, peak);
  }
  peak = peak_or_zero(splat(reduce_max(peak)));
  for (int64_t key = 0; key < a.keys; key += kLanes) {
    const Vec weight = weight_of(load(scores + key) - peak);
    store(scores + key, weight);
    total += weight;
  }
  const Vec factor = 1 / total_or_one(splat(reduce_sum(total)));
  for (int64_t key = 0; key < a.keys; key += kLanes)
    store(scores + key, load(scores + key) * factor);
}

// `rows` are numbered within the batch's item, and share one head of keys.
template <class T>
bool attend_rows(const Attention& a, int64_t batch, Range rows, Cache<T> k, Cache<T> v) {
  const int64_t width = round_up(a.size, kWide * kLanes),
                length = round_up(a.keys, kLanes) + kLanes;
  const Rows vectors = {scratch(kOutputSlot, rows.size() * (width + length)), width};
  const Rows scores = {vectors[rows.size()], length};
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Matrix q = a.q.of(batch, row / a.queries).from(row % a.queries, 0);
    copy_matrix(vectors[row - rows.begin], width, q, 1, a.size, true);
  }
  sweep(kScores<T>, scores, vectors, k, rows.size(), a);
  for (int64_t row = rows.begin; row < rows.end; ++row)
    weigh(a, a.mask.of(batch, row / a.queries), row % a.queries, scores[row - rows.begin]);
  fill(vectors.data, 0, rows.size() * width);
  sweep(kAccumulates<T>, vectors, scores, v, rows.size(), a);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    float* const out = writable(a.out.of(batch, row / a.queries), row % a.queries);
    copy(out, vectors[row - rows.begin], a.size);
  }
  return is_finite(vectors.data, width, rows.size(), a.size);
}

}  // namespace few

// As attend(), but it gives no logsumexp. The keys and values are at `k` and `v`, with the strides
// that `a` has for them, and adjacent columns.
template <class T>
bool attend_few(const Attention& a, const T* k, const T* v, int thread, int threads) {
  const int64_t shared = a.heads / a.kv_heads * a.queries;
  const Range own = share(a.batches * a.kv_heads * shared, thread, threads);
  bool finite = true;
  for (int64_t row = own.begin, count; row < own.end; row += count) {
    const int64_t batch = row / shared / a.kv_heads, kv_head = row / shared % a.kv_heads;
    const auto cache = [&](const T* data, const Heads& heads) {
      return few::Cache<T>{data + batch * heads.batch_stride + kv_head * heads.head_stride,
                           heads.row_stride};
    };
    const int64_t first = row - batch * a.kv_heads * shared;
    count = least(least(own.end - row, shared - row % shared), few::kRows);
    finite &= few::attend_rows(a, batch, {first, first + count}, cache(k, a.k), cache(v, a.v));
  }
  return finite;
}

}  // namespace gt
