#pragma once

namespace halfbyte::cuda::ptx {

/// Asks L2 for a run of memory, with address and size multiples of 16. Outside sm_90a it does nothing.
__device__ inline void cp_async_bulk_prefetch_l2([[maybe_unused]] const void* address,
                                                 [[maybe_unused]] int bytes) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

}  // namespace halfbyte::cuda::ptx
