// A vector of floats as wide as the target allows: AVX-512, AVX2, or 128 bits anywhere else.
//
// These are the compiler's own vector types, so + - * /, comparisons, `mask ? a : b` and v[i] just
// work. <immintrin.h> is left out because parsing it takes longer than compiling most kernels.
#pragma once

#include <stdint.h>

#define GT_INLINE inline __attribute__((always_inline))
#define GT_NOINLINE __attribute__((noinline))
#define GT_UNROLL _Pragma("GCC unroll 64")

#if defined(__AVX512F__)
#define GT_AVX512 1
#elif defined(__AVX2__) && defined(__FMA__)
#define GT_AVX2 1
#endif

namespace gt {

#if GT_AVX512
constexpr int kLanes = 16, kRegisters = 32;
#elif GT_AVX2
constexpr int kLanes = 8, kRegisters = 16;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
// Also the result of a comparison: all ones where it holds.
typedef int32_t IVec __attribute__((vector_size(4 * kLanes)));
typedef float UnalignedVec __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

constexpr float kInfinity = __builtin_inff();

GT_INLINE constexpr int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
GT_INLINE constexpr int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
GT_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
GT_INLINE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

template <int... I>
struct Lanes {};
#if GT_AVX512
using AllLanes = Lanes<0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15>;
#elif GT_AVX2
using AllLanes = Lanes<0, 1, 2, 3, 4, 5, 6, 7>;
#else
using AllLanes = Lanes<0, 1, 2, 3>;
#endif

template <int... I>
GT_INLINE IVec iota(Lanes<I...>) {
  return IVec{I...};
}
GT_INLINE IVec iota() { return iota(AllLanes{}); }

// Subtracting zero, unlike adding it, keeps the sign of -0.
GT_INLINE Vec splat(float x) { return x - Vec{}; }
GT_INLINE Vec load(const float* p) { return *reinterpret_cast<const UnalignedVec*>(p); }
GT_INLINE void store(float* p, Vec v) { *reinterpret_cast<UnalignedVec*>(p) = v; }
GT_INLINE void prefetch(const void* p) { __builtin_prefetch(p, 0, 3); }

// load(p, n) and store(p, v, n) touch only the first n floats, 0 <= n <= kLanes. The other lanes
// load as zero.
#if GT_AVX512
GT_INLINE uint16_t first_lanes(int n) { return static_cast<uint16_t>((1u << n) - 1); }
GT_INLINE Vec load(const float* p, int n) {
  return __builtin_ia32_loadups512_mask(p, Vec{}, first_lanes(n));
}
GT_INLINE void store(float* p, Vec v, int n) {
  __builtin_ia32_storeups512_mask(p, v, first_lanes(n));
}
#else
GT_INLINE Vec load(const float* p, int n) {
  if (n == kLanes) return load(p);
#if GT_AVX2
  return __builtin_ia32_maskloadps256(reinterpret_cast<const Vec*>(p), iota() < n);
#else
  return Vec{n > 0 ? p[0] : 0, n > 1 ? p[1] : 0, n > 2 ? p[2] : 0, 0};
#endif
}
GT_INLINE void store(float* p, Vec v, int n) {
  if (n == kLanes) return store(p, v);
#if GT_AVX2
  __builtin_ia32_maskstoreps256(reinterpret_cast<Vec*>(p), iota() < n, v);
#else
  for (int i = 0; i < n; ++i) p[i] = v[i];
#endif
}
#endif

GT_INLINE Vec fma(Vec a, Vec b, Vec c) {
#if (GT_AVX512 || GT_AVX2) && __has_builtin(__builtin_elementwise_fma)
  return __builtin_elementwise_fma(a, b, c);
#elif GT_AVX512
  return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4);
#elif GT_AVX2
  return __builtin_ia32_vfmaddps256(a, b, c);
#elif defined(__FP_FAST_FMAF) || defined(__ARM_FEATURE_FMA)
  GT_UNROLL for (int i = 0; i < kLanes; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
#else
  return a * b + c;
#endif
}

// How many lanes are in use when `left` floats remain.
GT_INLINE int lanes_for(int64_t left) { return static_cast<int>(most(0, least(left, kLanes))); }

// a > b ? a : b and a < b ? a : b, so b if either is a NaN. Left to itself the compiler takes two
// slower instructions.
#if GT_AVX512 && defined(__clang__)
GT_INLINE Vec higher(Vec a, Vec b) { return __builtin_ia32_maxps512(a, b, 4); }
GT_INLINE Vec lower(Vec a, Vec b) { return __builtin_ia32_minps512(a, b, 4); }
#elif GT_AVX512
GT_INLINE Vec higher(Vec a, Vec b) { return __builtin_ia32_maxps512_mask(a, b, a, -1, 4); }
GT_INLINE Vec lower(Vec a, Vec b) { return __builtin_ia32_minps512_mask(a, b, a, -1, 4); }
#elif GT_AVX2
GT_INLINE Vec higher(Vec a, Vec b) { return __builtin_ia32_maxps256(a, b); }
GT_INLINE Vec lower(Vec a, Vec b) { return __builtin_ia32_minps256(a, b); }
#else
GT_INLINE Vec higher(Vec a, Vec b) { return a > b ? a : b; }
GT_INLINE Vec lower(Vec a, Vec b) { return a < b ? a : b; }
#endif

// As torch.maximum and torch.minimum: a NaN on either side wins.
GT_INLINE Vec maximum(Vec a, Vec b) { return a == a ? higher(a, b) : a; }
GT_INLINE Vec minimum(Vec a, Vec b) { return a == a ? lower(a, b) : a; }

// Lane i of the result is lane Pick::at(i) of a followed by b.
template <class Pick, int... I>
GT_INLINE Vec shuffle(Vec a, Vec b, Lanes<I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pick::at(I)...);
#else
  return __builtin_shuffle(a, b, IVec{Pick::at(I)...});
#endif
}
template <class Pick>
GT_INLINE Vec shuffle(Vec a, Vec b) {
  return shuffle<Pick>(a, b, AllLanes{});
}

template <int Distance>
struct Partner {
  static constexpr int at(int i) { return i ^ Distance; }
};
// Of each pair of blocks of `Size` lanes, takes a's and then b's first (Which = 0) or second (Which
// = 1) block.
template <int Size, int Which>
struct Blocks {
  static constexpr int at(int i) { return (i & ~Size) + Which * Size + (i & Size ? kLanes : 0); }
};

template <int Distance = kLanes / 2, class Combine>
GT_INLINE float reduce(Vec v, Combine combine) {
  if constexpr (Distance == 0) {
    return v[0];
  } else {
    return reduce<Distance / 2>(combine(v, shuffle<Partner<Distance>>(v, v)), combine);
  }
}
GT_INLINE float reduce_sum(Vec v) {
  return reduce(v, [](Vec a, Vec b) { return a + b; });
}
GT_INLINE float reduce_max(Vec v) {
  return reduce(v, [](Vec a, Vec b) { return maximum(a, b); });
}
GT_INLINE float reduce_min(Vec v) {
  return reduce(v, [](Vec a, Vec b) { return minimum(a, b); });
}

GT_INLINE bool any(IVec mask) {
#if GT_AVX512
  return __builtin_ia32_cvtd2mask512(mask) != 0;
#elif GT_AVX2
  return __builtin_ia32_movmskps256((Vec)mask) != 0;
#else
  return (mask[0] | mask[1] | mask[2] | mask[3]) != 0;
#endif
}

// Lane i < Count of the result is the sum of v[i]'s lanes, added in the same order for any Count.
// Overwrites v.
template <int Count = kLanes, int Size = 1>
GT_INLINE Vec sum_each(Vec* v) {
  if constexpr (Size == kLanes) {
    return v[0];
  } else if constexpr (Count == 1) {
    v[0] += shuffle<Partner<Size>>(v[0], v[0]);
    return sum_each<1, 2 * Size>(v);
  } else {
    GT_UNROLL for (int i = 0; i < Count; i += 2) {
      v[i / 2] =
          shuffle<Blocks<Size, 0>>(v[i], v[i + 1]) + shuffle<Blocks<Size, 1>>(v[i], v[i + 1]);
    }
    return sum_each<Count / 2, 2 * Size>(v);
  }
}

// Transposes the square of kLanes vectors in place.
template <int Size = kLanes / 2>
GT_INLINE void transpose(Vec* v) {
  if constexpr (Size > 0) {
    GT_UNROLL for (int i = 0; i < kLanes; ++i) {
      if (i & Size) continue;
      const Vec a = v[i], b = v[i + Size];
      v[i] = shuffle<Blocks<Size, 0>>(a, b);
      v[i + Size] = shuffle<Blocks<Size, 1>>(a, b);
    }
    transpose<Size / 2>(v);
  }
}

}  // namespace gt
