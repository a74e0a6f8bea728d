// Thread block clusters (sm_90).
#pragma once

#include "device/cuda/ptx/barrier.cuh"

namespace halfbyte::cuda::ptx {

/// Meets every thread of the cluster, without ordering memory: the releasing form costs a GPU-wide fence.
__device__ inline void barrier_cluster_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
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
