#include "attention.h"

#include "attention_few.h"
#include "gemm.h"

namespace gt {
namespace {

constexpr int64_t kQueries = 64, kKeys = 128, kFewQueries = 4;

struct Head {
  Matrix q, k, v, mask, out, lse;
  Head(const Attention& a, int64_t batch, int64_t head)
      : q(a.q.of(batch, head)),
        k(a.k.of(batch, head / (a.heads / a.kv_heads))),
        v(a.v.of(batch, head / (a.heads / a.kv_heads))),
        mask(a.mask.of(batch, head)),
        out(a.out.of(batch, head)),
        lse(a.lse.of(batch, head)) {}
};

void store_lse(const Head& head, int64_t query, int count, Vec peak, Vec total) {
  for (int i = 0; i < count; ++i) {
    *writable(head.lse, query + i) = peak_or_zero(peak)[i] + __builtin_logf(total_or_one(total)[i]);
  }
}

// to[column][query] = factor * m[query][column], for rows of kQueries floats.
void load_transposed(float* to, const Matrix& m, Range queries, int64_t size, float factor) {
  copy_matrix(to, kQueries, m.from(queries.begin, 0).transposed(), size, queries.size(), true);
  for (int64_t d = 0; d < size; ++d) {
    for (int64_t i = 0; i < queries.size(); i += kLanes) {
      store(to + d * kQueries + i, load(to + d * kQueries + i) * factor);
    }
  }
}

// c = a b, or += it, where b and c have rows of kQueries floats.
void multiply_by_queries(float* c, const Matrix& a, const float* b, int64_t rows, int64_t depth,
                         int64_t queries, bool accumulate) {
  const int64_t* offsets =
      strided_offsets(scratch<int64_t>(kOffsetsSlot, depth), depth, a.col_stride);
  Block block = {{a.data, a.row_stride, nullptr, offsets},
                 {b, kQueries, kStrip},
                 c,
                 kQueries,
                 depth,
                 accumulate};
  multiply(block, {0, rows}, round_up(queries, kLanes));
}

// scores[key][query], masked. `spare` is as large as `scores`.
void score(const Attention& a, const Head& head, const float* q, Range queries, Range keys,
           float* scores, float* spare) {
  multiply_by_queries(scores, head.k.from(keys.begin, 0), q, keys.size(), a.size, queries.size(),
                      false);
  const Matrix mask = head.mask.from(queries.begin, keys.begin);
  const bool by_query = a.mask.data && mask.row_stride;
  if (by_query) copy_matrix(spare, kQueries, mask.transposed(), keys.size(), queries.size(), true);
  for (int64_t key = 0; key < keys.size() && a.mask.data; ++key) {
    for (int64_t i = key * kQueries; i < key * kQueries + queries.size(); i += kLanes) {
      store(scores + i, load(scores + i) +
                            (by_query ? load(spare + i) : splat(mask.data[key * mask.col_stride])));
    }
  }
  for (int64_t key = most(keys.begin, queries.begin + 1); key < keys.end && a.causal; ++key) {
    fill(scores + (key - keys.begin) * kQueries, -kInfinity, key - queries.begin);
  }
}

// Turns one vector of queries' scores into weights, and returns the factor by which their earlier
// sums shrink.
Vec weigh(float* scores, int64_t keys, Vec& peak, Vec& total) {
  Vec even = peak, odd = peak;  // these ignore a NaN, which reaches the result through its weight
  for (int64_t key = 0; key < keys; key += 2) {
    even = higher(load(scores + key * kQueries), even);
    odd = higher(load(scores + least(key + 1, keys - 1) * kQueries), odd);
  }
  const Vec highest = higher(even, odd), base = peak_or_zero(highest),
            shrink = weight_of(peak - base);
  Vec sum = total * shrink;
  for (int64_t key = 0; key < keys; ++key) {
    const Vec weight = weight_of(load(scores + key * kQueries) - base);
    store(scores + key * kQueries, weight);
    sum += weight;
  }
  peak = highest;
  total = sum;
  return shrink;
}

void scale_column(float* column, int64_t rows, Vec factor) {
  for (int64_t row = 0; row < rows; ++row)
    store(column + row * kQueries, load(column + row * kQueries) * factor);
}

Range keys_seen(const Attention& a, Range queries) {
  return {0, a.causal ? least(a.keys, queries.end) : a.keys};
}

// Of the keys or values that come after the last causal query. ATen multiplies some of them by
// weights of 0.
bool unseen_are_finite(const Attention& a, const Matrix& m) {
  bool finite = true;
  for (int64_t key = keys_seen(a, {0, a.queries}).end; key < a.keys; ++key) {
    const float* const row = m.from(key, 0).data;
    finite &=
        m.col_stride == 1 ? is_finite(row, 0, 1, a.size) : is_finite(row, m.col_stride, a.size, 1);
  }
  return finite;
}

bool attend_block(const Attention& a, const Head& head, Range queries) {
  float* const q = scratch(kOutputSlot, 2 * (a.size + kKeys) * kQueries);
  float *const sums = q + a.size * kQueries, *const scores = sums + a.size * kQueries;
  const int64_t vectors = ceil_div(queries.size(), kLanes);
  Vec peak[kQueries / kLanes], total[kQueries / kLanes];
  for (int64_t v = 0; v < vectors; ++v) peak[v] = splat(-kInfinity), total[v] = Vec{};
  load_transposed(q, head.q, queries, a.size, a.scale);

  const Range all = keys_seen(a, queries);
  if (all.empty()) fill(sums, 0, a.size * kQueries);
  const int64_t step = even_block(a.keys, kKeys);
  for (int64_t key = 0; key < all.end; key += step) {
    const Range keys = all.piece(key, step);
    score(a, head, q, queries, keys, scores, scores + kKeys * kQueries);
    for (int64_t v = 0; v < vectors; ++v) {
      const Vec shrink = weigh(scores + v * kLanes, keys.size(), peak[v], total[v]);
      if (key) scale_column(sums + v * kLanes, a.size, shrink);
    }
    multiply_by_queries(sums, head.v.from(key, 0).transposed(), scores, a.size, keys.size(),
                        queries.size(), key > 0);
  }
  for (int64_t v = 0; v < vectors; ++v) {
    const int64_t query = queries.begin + v * kLanes;
    scale_column(sums + v * kLanes, a.size, 1 / total_or_one(total[v]));
    if (a.lse.data) store_lse(head, query, lanes_for(queries.end - query), peak[v], total[v]);
  }
  copy_transposed(writable(head.out, queries.begin), head.out.row_stride, sums, kQueries, a.size,
                  queries.size(), false);
  return is_finite(sums, kQueries, a.size, queries.size());
}

// to[key] += weights[key][query] from[query]
void add_to_keys(const Matrix& to, const float* weights, const Matrix& from, Range keys,
                 Range queries, int64_t size) {
  const Rhs rows = {from.from(queries.begin, 0).data, from.row_stride, from.col_stride};
  compute({{weights, kQueries, 1},
           rows,
           writable(to, keys.begin),
           to.row_stride,
           keys.size(),
           size,
           queries.size(),
           true},
          {0, keys.size()}, {0, size}, Epilogue());
}

struct HeadGradients {
  Matrix out, q, k, v;
};

bool differentiate_block(const Attention& a, const Head& head, const HeadGradients& d,
                         Range queries) {
  float* const q = scratch(kOutputSlot, (3 * a.size + 2 * kKeys) * kQueries);
  float *const d_out = q + a.size * kQueries, *const d_q = d_out + a.size * kQueries;
  float *const weights = d_q + a.size * kQueries, *const d_scores = weights + kKeys * kQueries;
  load_transposed(q, head.q, queries, a.size, a.scale);
  load_transposed(d_out, d.out, queries, a.size, 1);
  float* const out = d_q;  // which is not needed yet
  load_transposed(out, head.out, queries, a.size, 1);
  const int64_t vectors = ceil_div(queries.size(), kLanes);
  Vec lse[kQueries / kLanes], mean[kQueries / kLanes];
  for (int64_t v = 0; v < vectors; ++v) {
    const int64_t query = queries.begin + v * kLanes;
    lse[v] =
        gather(head.lse.from(query, 0).data, head.lse.row_stride, lanes_for(queries.end - query));
    mean[v] = Vec{};
    for (int64_t i = v * kLanes; i < a.size * kQueries; i += kQueries)
      mean[v] += load(out + i) * load(d_out + i);
  }

  const Range all = keys_seen(a, queries);
  const int64_t step = even_block(a.keys, kKeys);
  for (int64_t key = 0; key < all.end; key += step) {
    const Range keys = all.piece(key, step);
    score(a, head, q, queries, keys, weights, d_scores);
    multiply_by_queries(d_scores, head.v.from(key, 0), d_out, keys.size(), a.size, queries.size(),
                        false);
    for (int64_t v = 0; v < vectors; ++v) {
      for (int64_t i = v * kLanes; i < keys.size() * kQueries; i += kQueries) {
        const Vec weight = weight_of(load(weights + i) - lse[v]);
        store(weights + i, weight);
        store(d_scores + i, weight * (load(d_scores + i) - mean[v]) * a.scale);
      }
    }
    multiply_by_queries(d_q, head.k.from(key, 0).transposed(), d_scores, a.size, keys.size(),
                        queries.size(), key > 0);
    add_to_keys(d.v, weights, d.out, keys, queries, a.size);
    add_to_keys(d.k, d_scores, head.q, keys, queries, a.size);
  }
  if (all.empty()) fill(d_q, 0, a.size * kQueries);
  copy_transposed(writable(d.q, queries.begin), d.q.row_stride, d_q, kQueries, a.size,
                  queries.size(), false);
  return is_finite(d_q, kQueries, a.size, queries.size());
}

}  // namespace

bool attend(const Attention& a, int thread, int threads) {
  if (a.size == 0) return true;
  // The gradient subtracts the logsumexp from scores that it computes in blocks. Large ones must
  // round alike in both.
  if (a.queries <= kFewQueries && !a.lse.data && a.k.col_stride == 1 && a.v.col_stride == 1)
    return attend_few(a, a.k.data, a.v.data, thread, threads);
  bool finite = true;
  const int64_t vectors = ceil_div(a.queries, kLanes);
  const Range own = share(a.batches * a.heads * vectors, thread, threads);
  for (int64_t unit = own.begin; unit < own.end;) {
    const int64_t index = unit / vectors, first = unit - index * vectors,
                  left = least(own.end - unit, vectors - first);
    const int64_t count = even_block(left, kQueries / kLanes);
    const Head head(a, index / a.heads, index % a.heads);
    finite &= attend_block(a, head, Range{0, a.queries}.piece(first * kLanes, count * kLanes));
    if (first == 0) finite &= unseen_are_finite(a, head.v);
    unit += count;
  }
  return finite;
}

bool attend_backward(const Attention& a, const AttentionGradients& gradients, int thread,
                     int threads) {
  if (a.size == 0) return true;
  bool finite = true;
  const Range own = share(a.batches * a.kv_heads, thread, threads), queries = {0, a.queries};
  for (int64_t index = own.begin; index < own.end; ++index) {
    const int64_t batch = index / a.kv_heads, kv_head = index % a.kv_heads,
                  group = a.heads / a.kv_heads;
    const Matrix d_k = gradients.k.of(batch, kv_head), d_v = gradients.v.of(batch, kv_head);
    for (int64_t key = 0; key < a.keys; ++key)
      fill(writable(d_k, key), 0, a.size), fill(writable(d_v, key), 0, a.size);
    for (int64_t head = kv_head * group; head < (kv_head + 1) * group; ++head) {
      const HeadGradients d = {gradients.out.of(batch, head), gradients.q.of(batch, head), d_k,
                               d_v};
      for (int64_t query = 0; query < a.queries; query += kQueries) {
        finite &= differentiate_block(a, Head(a, batch, head), d, queries.piece(query, kQueries));
      }
    }
    finite &= is_finite(d_k.data, d_k.row_stride, a.keys, a.size);
    finite &= unseen_are_finite(a, a.k.of(batch, kv_head)) &&
              unseen_are_finite(a, a.v.of(batch, kv_head));
  }
  return finite;
}

}  // namespace gt
