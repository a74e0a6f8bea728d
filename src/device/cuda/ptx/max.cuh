// Maxima that the C++ library lacks (sm_80).
#pragma once

#include <cstdint>

namespace halfbyte::cuda::ptx {

/// Unlike fmaxf, it keeps a NaN.
__device__ inline float max_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

/// Over a whole warp.
__device__ inline std::uint32_t redux_max(std::uint32_t value) {
  asm volatile("redux.sync.max.u32 %0, %0, 0xFFFFFFFF;" : "+r"(value));
  return value;
}

}  // namespace halfbyte::cuda::ptx
