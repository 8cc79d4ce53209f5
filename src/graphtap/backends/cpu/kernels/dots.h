// Short dot products within each 32-bit lane, which is a *cell* of four bytes or two bfloat16s.
//
// Their instructions are extensions of the instruction set. They are written in assembly and chosen
// at run time, so that one build serves processors with and without them.
#pragma once

#include "vector.h"

namespace gt {

using Cells = Vector<uint32_t, kLanes>;

GT_INLINE Cells load_cells(const char* p) { return (Cells)load(reinterpret_cast<const float*>(p)); }
GT_INLINE void store_cells(char* p, Cells v) { store(reinterpret_cast<float*>(p), (Vec)v); }
GT_INLINE Cells splat_cell(const char* p) {
  return *reinterpret_cast<const uint32_t*>(p) - Cells{};
}

// From memory that has `bytes` left, which may be none. Zeros stand for what is missing.
GT_INLINE Cells load_cells(const char* p, int64_t bytes) {
  if (bytes >= int64_t(sizeof(Cells))) return load_cells(p);
  return bytes > 0 ? (Cells)read_some<Vector<char, sizeof(Cells)>>(p, bytes) : Cells{};
}

// Copies `bytes`, and then zeros up to `padded`, in whole vectors.
GT_INLINE void copy_cells(char* to, const char* from, int64_t bytes, int64_t padded) {
  for (int64_t i = 0; i < padded; i += sizeof(Cells))
    store_cells(to + i, load_cells(from + i, bytes - i));
}

struct Extensions {
  bool vnni, bf16;
};

// Defining GT_NO_EXTENSIONS hides them.
inline Extensions extensions() {
#if (GT_AVX512 || GT_AVX2) && !defined(GT_NO_EXTENSIONS)
  static const Extensions found = [] {
    struct Registers {
      uint32_t a, b, c, d;
    };
    const auto features = [](int subleaf) {
      Registers r;
      asm("cpuid" : "=a"(r.a), "=b"(r.b), "=c"(r.c), "=d"(r.d) : "a"(7), "c"(subleaf));
      return r;
    };
    const Registers first = features(0);
    const uint32_t second = first.a > 0 ? features(1).a : 0;
    const bool avx512_vnni = first.c >> 11 & 1, avx_vnni = second >> 4 & 1;
    return Extensions{kLanes == 16 ? avx512_vnni : avx_vnni, bool(second >> 5 & 1)};
  }();
  return found;
#else
  return {};
#endif
}

#if GT_AVX512
// As in oneDNN's kernels, which eager runs on such a processor, subnormal numbers count as zero.
GT_INLINE Vec add_pairs(Vec sum, Cells a, Cells b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
#endif

// Adds the four products of unsigned and signed bytes. The unsigned ones have at most `Bits` bits.
// Nothing saturates.
template <bool kVnni, int Bits>
GT_INLINE IVec add_quads(IVec sum, Cells unsigned_bytes, Cells signed_bytes) {
  if constexpr (kVnni) {
#if GT_AVX512
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(unsigned_bytes), "v"(signed_bytes));
#elif GT_AVX2
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(unsigned_bytes), "x"(signed_bytes));
#endif
    return sum;
  }
  using Words = Vector<int16_t, 2 * kLanes>;
  const Words even = (Words)(unsigned_bytes & 0x00ff00ff),
              odd = (Words)(unsigned_bytes >> 8 & 0x00ff00ff);
  const Words signed_even = (Words)(signed_bytes << 8) >> 8, signed_odd = (Words)signed_bytes >> 8;
#if GT_AVX512 || GT_AVX2
  const auto paired = [](Words a, Words b) GT_LAMBDA {
    IVec sums;
    asm("vpmaddwd %2, %1, %0" : "=v"(sums) : "v"(a), "v"(b));
    return sums;
  };
  if constexpr (Bits < 8) {
    Words sums;
    asm("vpmaddubsw %2, %1, %0" : "=v"(sums) : "v"(unsigned_bytes), "v"(signed_bytes));
    return sum + paired(sums, Words{} + 1);
  }
#else
  const auto paired = [](Words a, Words b) GT_LAMBDA {
    const Cells products = (Cells)(a * b);
    return ((IVec)(products << 16) >> 16) + ((IVec)products >> 16);
  };
#endif
  return sum + (paired(even, signed_even) + paired(odd, signed_odd));
}

}  // namespace gt
