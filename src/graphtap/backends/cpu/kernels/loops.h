// The skeleton of a generated loop: a thread's share of it, the sweep along a row, and reductions.
#pragma once

// On x86, GCC interleaves independent work only if asked. Before version 12 this pragma would
// discard other flags.
#if __GNUC__ >= 12 && !defined(__clang__)
#pragma GCC optimize("schedule-insns", "sched-pressure")
#endif

#include "functions.h"

namespace gt {

// Walks a thread's share of the rows, which have N indices, giving the span [begin, end) of each
// that is its own. Threads split a row only between vectors.
template <int N>
struct Share {
  struct Sizes {
    int64_t of[N + 1];
  };
  int64_t index[N + 1] = {}, begin, end;

  GT_INLINE Share(Sizes sizes, int64_t length, int thread, int threads)
      : sizes_(sizes), length_(length) {
    const int64_t per_row = ceil_div(length, kLanes);
    int64_t total = per_row, first = 0;
    GT_UNROLL for (int d = 0; d < N; ++d) total *= sizes.of[d];
    left_ = total;
    if (threads > 1) {
      first = total * thread / threads;
      left_ = total * (thread + 1) / threads - first;
    }
    begin = 0;
    if (first > 0) {
      int64_t row = first / per_row;
      begin = first % per_row * kLanes;
      GT_UNROLL for (int d = N - 1; d >= 0; --d) index[d] = row % sizes.of[d], row /= sizes.of[d];
    }
    left_ = left_ * kLanes + begin;
    end = least(length, left_);
  }
  GT_INLINE bool more() const { return left_ > begin; }
  GT_INLINE void next() {
    left_ -= round_up(length_, kLanes);
    begin = 0;
    end = least(length_, left_);
    GT_UNROLL for (int d = N - 1; d >= 0; --d) {
      if (++index[d] < sizes_.of[d]) break;
      index[d] = 0;
    }
  }

 private:
  Sizes sizes_;
  int64_t length_,
      left_;  // left_ counts from the start of this row, with rows padded to whole vectors
};

template <int W, bool kWhole, class Body>
GT_INLINE void each_vector(int64_t begin, int64_t end, Body body) {
  for (; begin + W <= end; begin += W) body(begin, W);
  if constexpr (!kWhole) {
    const int lanes = static_cast<int>(end - begin);
    if (lanes >= W) __builtin_unreachable();
    if (lanes > 0) body(begin, lanes);
  }
}

// For a body that is one long chain of dependent operations, of which a processor can overlap too
// few by itself. It returns its stores as a function, so that the compiler is free to interleave
// the work for several vectors.
template <int W, bool kWhole, class Body>
GT_INLINE void each_vector_together(int64_t begin, int64_t end, Body body) {
  for (; begin + 4 * W <= end; begin += 4 * W) {
    const auto a = body(begin, W), b = body(begin + W, W), c = body(begin + 2 * W, W),
               d = body(begin + 3 * W, W);
    a(), b(), c(), d();
  }
  each_vector<W, kWhole>(begin, end, [&](int64_t i, int lanes) GT_LAMBDA { body(i, lanes)(); });
}

template <class T>
constexpr T highest() {
  if constexpr (kFloating<T>)
    return T(kInfinity);
  else
    return T(-1) > 0 ? T(-1) : T(~0ull >> (65 - 8 * sizeof(T)));
}
template <class T>
constexpr T lowest() {
  if constexpr (kFloating<T>)
    return -highest<T>();
  else
    return T(~highest<T>());
}

#define GT_REDUCTION(Name, identity, combination) \
  struct Name {                                   \
    template <class V, class T = Element<V>>      \
    static GT_INLINE V start() {                  \
      return T(identity) - V{};                   \
    }                                             \
    template <class V>                            \
    static GT_INLINE V combine(V a, V b) {        \
      return combination;                         \
    }                                             \
  }
GT_REDUCTION(ReduceAdd, 0, a + b);
GT_REDUCTION(ReduceMul, 1, a* b);
GT_REDUCTION(ReduceMax, lowest<T>(), larger(a, b));
GT_REDUCTION(ReduceMin, highest<T>(), smaller(a, b));
GT_REDUCTION(ReduceAtLeast, lowest<T>(), at_least(a, b));
GT_REDUCTION(ReduceAnd, -1, a& b);
GT_REDUCTION(ReduceOr, 0, a | b);

// Combines all lanes, and leaves the result in each.
template <class Op, class V, int kDistance = kWidth<V> / 2>
GT_INLINE V combine_lanes(V v) {
  if constexpr (kDistance == 0) {
    return v[0] - V{};
  } else {
    V other;
#if defined(__clang__)
    GT_UNROLL for (int lane = 0; lane < kWidth<V>; ++lane) other[lane] = v[lane ^ kDistance];
#else
    other = __builtin_shuffle(
        v, __builtin_convertvector(lane_numbers<kWidth<V>>() ^ kDistance, decltype(v == v)));
#endif
    return combine_lanes<Op, V, kDistance / 2>(Op::combine(v, other));
  }
}

// Passes the value on. The data is bad unless the condition holds in each of the first lanes.
template <class V, class M>
GT_INLINE V checked(V value, M condition, int lanes, bool& bad) {
  const M failed = ~condition & (lane_numbers<kWidth<M>>() < lanes);
  if constexpr (kSame<M, IVec>)
    bad |= any(failed);
  else
    bad |= any((IVec)doubled((Vector<float, kWidth<M>>)failed, AllLanes{}));
  return value;
}

template <class Op, class V>
struct Accumulator {
  V total = Op::template start<V>();
  GT_INLINE void take(V v, int lanes) {
    constexpr int W = kWidth<V>;
    if (lanes != W) v = select(lane_numbers<W>() < MaskLane<W>(lanes), v, Op::template start<V>());
    total = Op::combine(total, v);
  }
  GT_INLINE V by_lane() const { return total; }
  GT_INLINE V across_lanes() const { return combine_lanes<Op>(total); }
};

// A sum in three levels, so that no addition meets a total that is vastly larger than its terms.
struct Cascade;
template <class V>
struct Accumulator<Cascade, V> {
  static constexpr uint64_t kBlock = 128;
  Accumulator<ReduceAdd, V> low;
  V middle{}, high{};
  uint64_t count = 0;
  GT_INLINE void take(V v, int lanes) {
    low.take(v, lanes);
    if (__builtin_expect(++count % kBlock != 0, 1)) return;
    middle += low.total, low.total = V{};
    if (count % (kBlock * kBlock) == 0) high += middle, middle = V{};
  }
  GT_INLINE V by_lane() const { return low.total + middle + high; }
  GT_INLINE V across_lanes() const { return combine_lanes<ReduceAdd>(by_lane()); }
};

}  // namespace gt
