// Per-thread asynchronous copies and prefetches (sm_80). They take no L2 cache hint: with one, ptxas 13 can
// emit an illegal instruction for sm_90.
#pragma once

#include "device/cuda/ptx/shared_address.cuh"

namespace halfbyte::cuda::ptx {

/// Copies 16 bytes past L1.
__device__ inline void cp_async(void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

/// Copies `bytes` (0 to 16) past L1 and fills the rest of the 16 with zeros.
__device__ inline void cp_async(void* to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(bytes)
               : "memory");
}

__device__ inline void cp_async_commit_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
__device__ void cp_async_wait_group() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

__device__ inline void prefetch_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace halfbyte::cuda::ptx
