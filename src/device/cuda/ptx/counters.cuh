// A counter in global memory by which threads of one kernel tell other blocks that TMA may read what they
// have stored (sm_90).
#pragma once

#include <cstdint>

namespace halfbyte::cuda::ptx {

/// Adds 1, after the stores of this thread and of those that it has met at a barrier.
__device__ inline void red_release(std::int32_t* counter) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

/// Waits until the counter has reached `count`.
__device__ inline void acquire_count(const std::int32_t* counter, std::int32_t count) {
  std::int32_t value;
  do {
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  } while (value < count);
}

/// Orders ordinary accesses of global memory before this thread's next TMA copies.
__device__ inline void fence_proxy_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

}  // namespace halfbyte::cuda::ptx
