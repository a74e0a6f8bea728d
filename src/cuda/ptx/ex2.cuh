#pragma once

namespace halfbyte::cuda::ptx {

/// 2^x in one instruction: exp2f adds three to keep subnormal results.
__device__ inline float ex2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

}  // namespace halfbyte::cuda::ptx
