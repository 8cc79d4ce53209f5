// What generated CUDA kernels share. It includes nothing, so NVRTC needs no headers.
//
// A 16-bit float is held as the float that equals it.
#define GT_DEVICE static __device__ __forceinline__

typedef long long int64;
typedef unsigned long long uint64;

struct BFloat16 {
  unsigned short bits;
};
struct Float16 {
  unsigned short bits;
};

template <int N>
struct Words {
  int64 of[N];
};

template <class T>
GT_DEVICE T decode(T x) {
  return x;
}
GT_DEVICE float decode(BFloat16 x) { return __uint_as_float(unsigned(x.bits) << 16); }

// To the nearest, ties to even.
GT_DEVICE BFloat16 to_bfloat16(float x) {
  const unsigned bits = __float_as_uint(x);
  return {static_cast<unsigned short>(x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

#ifdef __CUDA_ARCH__
GT_DEVICE float decode(Float16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}
GT_DEVICE Float16 to_float16(float x) {
  Float16 narrow;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(x));
  return narrow;
}
#else
GT_DEVICE float decode(Float16 x) { return __builtin_bit_cast(_Float16, x); }
GT_DEVICE Float16 to_float16(float x) { return __builtin_bit_cast(Float16, _Float16(x)); }
#endif

// A number that varies by call is its bits, or in a graph lies in the device's memory.
GT_DEVICE double number(int64 bits, int64 address) {
  return address ? *reinterpret_cast<const double*>(address) : __longlong_as_double(bits);
}

// A NaN in x is kept, and one in the bound ignored.
template <class T>
GT_DEVICE T at_least(T x, T bound) {
  return bound > x ? bound : x;
}
template <class T>
GT_DEVICE T at_most(T x, T bound) {
  return bound < x ? bound : x;
}

// A NaN on either side wins.
template <class T>
GT_DEVICE T larger(T a, T b) {
  return b != b ? b : at_least(a, b);
}
template <class T>
GT_DEVICE T smaller(T a, T b) {
  return b != b ? b : at_most(a, b);
}

// An index that is out of range stops the kernel, as it does in eager.
GT_DEVICE int64 locate(int64 index, int64 size, int64 lowest) {
  assert(index >= lowest && index < size);
  return index < 0 ? index + size : index;
}

// Combines the values of a row's lanes, and gives each the result. A lane's neighbour is `apart`
// threads away. Every thread of the block must call it.
template <int kThreads, class T, class Combine>
GT_DEVICE T across_lanes(T value, int lane, int lanes, int apart, Combine combine) {
  __shared__ T values[kThreads];
  const int own = threadIdx.y * blockDim.x + threadIdx.x;
  values[own] = value;
  __syncthreads();
  for (int half = lanes / 2; half > 0; half /= 2) {
    if (lane < half) values[own] = combine(values[own], values[own + half * apart]);
    __syncthreads();
  }
  const T total = values[own - lane * apart];
  __syncthreads();
  return total;
}
