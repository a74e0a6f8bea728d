// Thread block clusters (sm_90).
#pragma once

#include "device/cuda/ptx/barrier.cuh"

namespace halfbyte::cuda::ptx {

/// For kernels that are also compiled for older cards.
#if __CUDA_ARCH__ >= 900
inline constexpr bool kHasClusters = true;
#else
inline constexpr bool kHasClusters = false;
#endif

/// Meets every thread of the cluster, without ordering memory: the releasing form costs a GPU-wide fence.
__device__ inline void barrier_cluster_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
}

/// The same, and shows what each has stored in shared memory to all.
__device__ inline void barrier_cluster() {
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

/// A pointer to the same place in the shared memory of the cluster's block `rank`.
template <class T>
__device__ T* in_block(T* local, int rank) {
  T* remote;
  asm("mapa.u64 %0, %1, %2;" : "=l"(remote) : "l"(local), "r"(rank));
  return remote;
}

/// The address that `local` has in the shared memory of the cluster's block `rank`.
__device__ inline std::uint32_t mapa(const void* local, int rank) {
  std::uint32_t remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(shared_address(local)), "r"(rank));
  return remote;
}

/// `barrier` comes from `mapa`.
__device__ inline void mbarrier_arrive_remote(std::uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

/// Stores four floats in another block and counts their bytes on a barrier of that block.
__device__ inline void st_async(std::uint32_t to, const float* values, std::uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
          to),
      "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]), "r"(barrier)
      : "memory");
}

}  // namespace halfbyte::cuda::ptx
