// The multiprocessor's cycle counter.
#pragma once

#include <cstdint>

namespace halfbyte::cuda::ptx {

/// It wraps round within seconds.
__device__ inline std::uint32_t clock() {
  std::uint32_t cycles;
  asm volatile("mov.u32 %0, %%clock;" : "=r"(cycles));
  return cycles;
}

}  // namespace halfbyte::cuda::ptx
