// Adds the accumulators of the blocks of a cluster that divided K, without atomics or global memory.
//
// Warp w of block w % splits owns the sum of all warps w. The others push their registers into its block's
// shared memory, and it adds them in a fixed order.
#pragma once

#include "cuda/common/numeric.cuh"
#include "cuda/ptx/cluster.cuh"

namespace halfbyte::cuda {

template <int kWarps>
struct ClusterSum {
  ptx::Mbarrier delivered[kWarps];

  /// Called by a whole warp, before a block-wide barrier.
  __device__ void init() {
    if (lane_index() < kWarps) ptx::mbarrier_init(&delivered[lane_index()], 1);
    ptx::fence_mbarrier_init();
  }

  /// Warps that hold no accumulator call this instead of `add`.
  static __device__ void stand_by() { ptx::barrier_cluster_relaxed(); }

  /// Returns whether this warp now holds the sum. It can be called once. `inbox` may be memory that the block
  /// used until now, with room for ceil(kWarps / splits) * (splits - 1) warps' accumulators.
  template <int kCount>
  __device__ bool add(float (&values)[kCount], float4* inbox, int split, int splits, int warp) {
    constexpr int kMessageVectors = kCount / 4 * kWarpThreads;
    const int owner = warp % splits;
    float4* messages = inbox + warp / splits * (splits - 1) * kMessageVectors + lane_index();
    if (split == owner && lane_index() == 0) {
      ptx::mbarrier_arrive_expect_tx(&delivered[warp], (splits - 1) * kMessageVectors * sizeof(float4));
    }
    ptx::barrier_cluster_relaxed();  // Every inbox is free from here on.

    if (split != owner) {
      const std::uint32_t to = ptx::mapa(messages + (split - (split > owner)) * kMessageVectors, owner);
      const std::uint32_t barrier = ptx::mapa(&delivered[warp], owner);
#pragma unroll
      for (int i = 0; i < kCount / 4; ++i)
        ptx::st_async(to + i * kWarpThreads * sizeof(float4), values + 4 * i, barrier);
      return false;
    }
    ptx::mbarrier_wait(&delivered[warp], 0);
#pragma unroll 1
    for (int message = 0; message < splits - 1; ++message) {
#pragma unroll
      for (int i = 0; i < kCount / 4; ++i) {
        const float4 part = messages[message * kMessageVectors + i * kWarpThreads];
        values[4 * i] += part.x;
        values[4 * i + 1] += part.y;
        values[4 * i + 2] += part.z;
        values[4 * i + 3] += part.w;
      }
    }
    return true;
  }
};

}  // namespace halfbyte::cuda
