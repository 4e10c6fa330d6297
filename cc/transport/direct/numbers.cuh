// The types that kernels compute with: how each is stored, and the wider type for its sums.
#pragma once

namespace jaxcoll::direct {

template <typename T, typename W = T>
struct Native {
  using Stored = T;
  using Wide = W;
  static __forceinline__ W Widen(T value) { return value; }
  static __forceinline__ T Narrow(W value) { return value; }
};

struct Float16 {
  using Stored = unsigned short;
  using Wide = float;
  static __forceinline__ float Widen(Stored bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
  static __forceinline__ Stored Narrow(float value) {
    Stored bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
  }
};

struct BFloat16 {
  using Stored = unsigned short;
  using Wide = float;
  static __forceinline__ float Widen(Stored bits) { return __uint_as_float(unsigned{bits} << 16); }
  static __forceinline__ Stored Narrow(float value) {
#if __CUDA_ARCH__ >= 800
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %1;" : "=r"(pair) : "f"(value));
    return pair;
#else
    const unsigned bits = __float_as_uint(value);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
  }
};

template <typename T, int kCount>
struct alignas(sizeof(T) * kCount) Vector {
  T values[kCount];
};

}  // namespace jaxcoll::direct
