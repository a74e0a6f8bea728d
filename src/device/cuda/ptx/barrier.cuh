// Named barriers, and the barriers in shared memory that count threads and bytes (sm_90).
#pragma once

#include "device/cuda/ptx/shared_address.cuh"

namespace halfbyte::cuda::ptx {

/// Barrier 0 belongs to __syncthreads.
template <int kBarrier, int kThreads>
__device__ void bar_sync() {
  static_assert(kBarrier > 0 && kBarrier < 16 && kThreads % 32 == 0);
  asm volatile("bar.sync %0, %1;" ::"n"(kBarrier), "n"(kThreads) : "memory");
}

/// The same for a barrier or a number of threads that is known only at run time.
__device__ inline void bar_sync(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

/// Counts towards a barrier without waiting for it.
__device__ inline void bar_arrive(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

using Mbarrier = std::uint64_t;

__device__ inline void mbarrier_init(Mbarrier* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals)
               : "memory");
}

/// Shows initialized barriers to TMA and to the rest of the cluster.
__device__ inline void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ inline void mbarrier_arrive(Mbarrier* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

__device__ inline void mbarrier_arrive_expect_tx(Mbarrier* barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
               "r"(bytes)
               : "memory");
}

/// Whether the phase with this parity is complete.
__device__ inline bool mbarrier_test_wait(Mbarrier* barrier, std::uint32_t parity) {
  int done;
  asm volatile(
      "{\n.reg .pred p;\nmbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;\nselp.b32 %0, 1, 0, p;\n}"
      : "=r"(done)
      : "r"(shared_address(barrier)), "r"(parity)
      : "memory");
  return done != 0;
}

/// Waits until the phase with this parity is complete. On a new barrier, parity 1 passes at once.
__device__ inline void mbarrier_wait(Mbarrier* barrier, std::uint32_t parity) {
#if __CUDA_ARCH__ < 900
  while (!mbarrier_test_wait(barrier, parity)) __nanosleep(20);
#else
  asm volatile(
      "{\n"
      ".reg .pred done;\n"
      "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra retry;\n"
      "}" ::"r"(shared_address(barrier)),
      "r"(parity)
      : "memory");
#endif
}

}  // namespace halfbyte::cuda::ptx
