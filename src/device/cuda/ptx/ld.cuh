#pragma once

#include <cstdint>

namespace halfbyte::cuda::ptx {

/// Reads a value that another kernel may be writing. It comes from L2, so no stale copy stays in L1.
__device__ inline std::int32_t ld_relaxed(const std::int32_t* address) {
  std::int32_t value;
  asm volatile("ld.relaxed.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}

}  // namespace halfbyte::cuda::ptx
