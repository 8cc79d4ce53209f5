// Vectors of W elements of any dtype, for generated loops. A bool is a lane of all ones or all
// zeros, and a 16-bit float is the float that equals it.
#pragma once

#include "simd.h"

#define GT_LAMBDA __attribute__((always_inline))

namespace gt {

template <class T, int W>
struct VectorOf {
  typedef T type __attribute__((vector_size(sizeof(T) * W)));
};
template <class T, int W>
using Vector = typename VectorOf<T, W>::type;
// Only a loop over bytes has more lanes than a vector of floats.
template <bool kOverBytes>
struct MaskLaneOf {
  using type = int32_t;
};
template <>
struct MaskLaneOf<true> {
  using type = int8_t;
};
template <int W>
using MaskLane = typename MaskLaneOf<(W > kLanes)>::type;
template <int W>
using Mask = Vector<MaskLane<W>, W>;

template <class T>
T plain(T);
template <class V>
using Element = decltype(plain(V{}[0]));
template <class V>
constexpr int kWidth = sizeof(V) / sizeof(Element<V>);
template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;
template <class T>
constexpr bool kFloating = kSame<T, float> || kSame<T, double>;

template <class To, class From>
GT_INLINE To bits_as(From value) {
  To result;
  __builtin_memcpy(&result, &value, sizeof(To));
  return result;
}

// GCC converts lane by lane unless each step at most doubles the size, and integers become floats
// from 32 bits.
template <class T, class V>
GT_INLINE Vector<T, kWidth<V>> each_as(V v) {
#if GT_AVX512 && !defined(__clang__)
  using To = Vector<T, kWidth<V>>;
  if constexpr (kSame<V, Vector<uint8_t, 16>> && kSame<T, int32_t>) {
    return __builtin_ia32_pmovzxbd512_mask((Vector<char, 16>)v, To{}, -1);
  } else if constexpr (kSame<V, Vector<uint16_t, 16>> && kSame<T, uint32_t>) {
    return (To)__builtin_ia32_pmovzxwd512_mask((Vector<int16_t, 16>)v, IVec{}, -1);
  } else if constexpr (kSame<V, Vector<uint32_t, 16>> && kSame<T, uint16_t>) {
    return (To)__builtin_ia32_pmovdw512_mask((IVec)v, Vector<int16_t, 16>{}, -1);
  }
#endif
  if constexpr (sizeof(v[0]) == 1 && sizeof(T) > 2) {
    return each_as<T>(each_as<int16_t>(v));
  } else if constexpr (sizeof(v[0]) == 2 && (sizeof(T) > 4 || kFloating<T>)) {
    return each_as<T>(each_as<int32_t>(v));
  } else {
    return __builtin_convertvector(v, Vector<T, kWidth<V>>);
  }
}

template <class V>
GT_INLINE Mask<kWidth<V>> to_mask(V comparison) {
  return each_as<MaskLane<kWidth<V>>>(comparison);
}

template <class M, class V>
GT_INLINE V select(M mask, V a, V b) {
  return __builtin_convertvector(mask, decltype(a == b)) != 0 ? a : b;
}

template <int W>
GT_INLINE Mask<W> lane_numbers() {
  if constexpr (W > kLanes) {
    Mask<W> numbers;
    GT_UNROLL for (int lane = 0; lane < W; ++lane) numbers[lane] = lane;
    return numbers;
  } else {
    return bits_as<Mask<W>>(iota());
  }
}

template <int W, class T>
GT_INLINE Vector<T, W> count_from(T start, T step) {
  return start + step * each_as<T>(lane_numbers<W>());
}

// To the nearest, ties to even.
template <class V>
GT_INLINE V round_bfloat16(V x) {
  const auto bits = (Vector<uint32_t, kWidth<V>>)x;
  return x != x ? (V)(bits | 0x7fc00000u) : (V)((bits + 0x7fff + ((bits >> 16) & 1)) & 0xffff0000u);
}

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

// How a dtype lies in memory, and what vector stands for it.
template <class T>
struct Format {
  using Stored = T;
  template <class V>
  static GT_INLINE V decode(V v) {
    return v;
  }
  template <class V>
  static GT_INLINE V encode(V v) {
    return v;
  }
};
template <>
struct Format<bool> {
  using Stored = uint8_t;
  template <class V>
  static GT_INLINE auto decode(V v) {
    return (Mask<kWidth<V>>)(each_as<MaskLane<kWidth<V>>>(v) != 0);
  }
  template <class V>
  static GT_INLINE auto encode(V v) {
#if GT_AVX512 && !defined(__clang__)
    if constexpr (kSame<V, IVec>)
      return (Vector<uint8_t, 16>)__builtin_ia32_pmovdb512_mask(v & 1, Vector<char, 16>{}, -1);
#endif
    if constexpr (kWidth<V> > kLanes)
      return each_as<uint8_t>(v & 1);
    else
      return each_as<uint8_t>(each_as<uint16_t>(v & 1));
  }
};
template <>
struct Format<BFloat16> {
  using Stored = uint16_t;
  template <class V>
  static GT_INLINE auto decode(V v) {
    return (Vector<float, kWidth<V>>)(each_as<uint32_t>(v) << 16);
  }
  template <class V>
  static GT_INLINE auto encode(V v) {
    return each_as<uint16_t>((Vector<uint32_t, kWidth<V>>)v >> 16);
  }
};
template <>
struct Format<Float16> {
  using Stored = uint16_t;
  template <class V>
  static GT_INLINE auto decode(V v) {
    using Floats = Vector<float, kWidth<V>>;
#if GT_AVX512 || GT_AVX2
    if constexpr (kWidth<V> == kLanes) {
      Floats x;
      asm("vcvtph2ps %1, %0" : "=v"(x) : "v"(v));
      return x;
    }
#endif
    const auto half = each_as<uint32_t>(v), moved = (half & 0x7fff) << 13;
    using Bits = decltype(+half);
    const Floats subnormal = (Floats)(moved + (113 << 23)) - 0x1p-14f;
    const Bits other = moved + (moved >= 31 << 23 ? Bits{} + (224 << 23) : Bits{} + (112 << 23));
    return (Floats)((moved < 1 << 23 ? (Bits)subnormal : other) | (half & 0x8000) << 16);
  }
  // To the nearest, ties to even.
  template <class V>
  static GT_INLINE auto encode(V v) {
#if GT_AVX512 || GT_AVX2
    if constexpr (kWidth<V> == kLanes) {
      Vector<uint16_t, kLanes> half;
      asm("vcvtps2ph $0, %1, %0" : "=v"(half) : "v"(v));
      return half;
    }
#endif
    using Bits = Vector<uint32_t, kWidth<V>>;
    const Bits size = (Bits)v & 0x7fffffff;
    // Adding 0.5 leaves a multiple of the least float16 in the lowest bits.
    const Bits subnormal = (Bits)((V)size + 0.5f) - (126 << 23);
    const Bits normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    const Bits too_large = size > 255 << 23 ? Bits{} + 0x7e00 : Bits{} + 0x7c00;
    const Bits half = size < 113 << 23 ? subnormal : size < 143 << 23 ? normal : too_large;
    return each_as<uint16_t>(half | ((Bits)v >> 16 & 0x8000));
  }
};
template <class V>
GT_INLINE V round_float16(V x) {
  return Format<Float16>::decode(Format<Float16>::encode(x));
}

template <class T>
using Stored = typename Format<T>::Stored;

template <int W, class T>
GT_INLINE auto broadcast(T value) {
  if constexpr (kSame<T, bool>) {
    return Mask<W>{} - MaskLane<W>(value);
  } else {
    return Format<T>::decode(bits_as<Stored<T>>(value) - Vector<Stored<T>, W>{});
  }
}

template <class From, class To, class V>
GT_INLINE auto convert(V v) {
  if constexpr (kSame<To, bool>) {
    return to_mask(v != 0);
  } else if constexpr (kSame<From, bool>) {
    return each_as<To>(v & 1);
  } else if constexpr (kFloating<From> && sizeof(To) < 4) {
    // As eager does, so that values out of range wrap in the same way. A float beyond int32 ends
    // in a byte of zeros, which is also what x86 makes of it.
    if constexpr (kSame<To, uint8_t> && !(kSame<From, float> && kLanes > 4))
      return each_as<To>(each_as<int64_t>(v));
    else
      return each_as<To>(each_as<int32_t>(v));
  } else {
    return each_as<To>(v);
  }
}

// The first lanes of a vector, from memory that may end right after them. The other lanes are zero.
template <class V, class T>
GT_INLINE V read_some(const T* p, int lanes) {
#if GT_AVX512 && !defined(__clang__)
  const uint64_t mask = ~0ull >> (64 - lanes * sizeof(T));
  const char* bytes = reinterpret_cast<const char*>(p);
  if constexpr (sizeof(V) == 64)
    return (V)__builtin_ia32_loaddquqi512_mask(bytes, Vector<char, 64>{}, mask);
  else if constexpr (sizeof(V) == 32)
    return (V)__builtin_ia32_loaddquqi256_mask(bytes, Vector<char, 32>{}, mask);
  else
    return bits_as<V>(__builtin_ia32_loaddquqi128_mask(bytes, Vector<char, 16>{}, mask));
#else
  if constexpr (sizeof(V) == sizeof(Vec) && sizeof(T) >= 4) {
    return (V)load(reinterpret_cast<const float*>(p), lanes * int(sizeof(T) / 4));
  } else {
    V v{};
    for (int lane = 0; lane < lanes; ++lane) v[lane] = p[lane];
    return v;
  }
#endif
}

template <class V, class T>
GT_INLINE void write_some(T* p, V v, int lanes) {
  if constexpr (sizeof(V) == sizeof(Vec) && sizeof(T) >= 4) {
    store(reinterpret_cast<float*>(p), (Vec)v, lanes * int(sizeof(T) / 4));
  } else {
    for (int lane = 0; lane < lanes; ++lane) p[lane] = v[lane];
  }
}

template <int W, class T>
GT_INLINE auto read_whole(const T* p) {
  Vector<Stored<T>, W> v;
  __builtin_memcpy(&v, p, sizeof(v));
  return Format<T>::decode(v);
}

// Lane i is p[i * stride + place(i)].
template <int W, class T, class Place>
GT_INLINE auto read_each(const T* p, int64_t stride, int lanes, Place place) {
  if constexpr (W == 1) return read_whole<W>(p + place(0));
  const auto* stored = reinterpret_cast<const Stored<T>*>(p);
  Vector<Stored<T>, W> v{};
  if (__builtin_constant_p(lanes) && lanes == W) {
    GT_UNROLL for (int lane = 0; lane < W; ++lane) v[lane] = stored[lane * stride + place(lane)];
  } else {
    for (int lane = 0; lane < lanes; ++lane) v[lane] = stored[lane * stride + place(lane)];
  }
  return Format<T>::decode(v);
}

template <int W, class T>
GT_INLINE auto read(const T* p, int64_t stride, int lanes) {
  using V = Vector<Stored<T>, W>;
  if constexpr (W == 1) return read_whole<W>(p);
#if !defined(__clang__)
  if (__builtin_constant_p(stride) && stride == -1 && lanes == W) {
    const auto v = read_whole<W>(p - (W - 1));
    const auto backwards = MaskLane<W>(W - 1) - lane_numbers<W>();
    return __builtin_shuffle(v, __builtin_convertvector(backwards, decltype(v == v)));
  }
#endif
  if (stride != 1) return read_each<W>(p, stride, lanes, [](int) { return 0; });
  if (lanes != W)
    return Format<T>::decode(read_some<V>(reinterpret_cast<const Stored<T>*>(p), lanes));
  return read_whole<W>(p);
}

// As read_each, where the place is the same for every lane.
template <int W, class T, class Place>
GT_INLINE auto read_row(const T* p, int64_t stride, int lanes, Place place) {
  return read<W>(p + place(0), stride, lanes);
}

template <int W, class T, class V>
GT_INLINE void write(T* p, int64_t stride, V value, int lanes) {
  auto* stored = reinterpret_cast<Stored<T>*>(p);
  const auto v = Format<T>::encode(value);
  if (W > 1 && stride != 1) {
    for (int lane = 0; lane < lanes; ++lane) stored[lane * stride] = v[lane];
  } else if (lanes != W) {
    write_some(stored, v, lanes);
  } else {
    __builtin_memcpy(stored, &v, sizeof(v));
  }
}

// How far an index moves an address. One that is out of range moves it nowhere, and is bad.
template <class T>
GT_INLINE int64_t locate(const T* index, int64_t stride, int64_t size, int64_t lowest, bool& bad) {
  const int64_t i = *index;
  if (__builtin_expect(uint64_t(i - lowest) >= uint64_t(size - lowest), 0)) return bad = true, 0;
  return (lowest && i < 0 ? i + size : i) * stride;
}

}  // namespace gt
