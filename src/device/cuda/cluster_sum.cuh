// Adds the accumulators of warps that divided K, within a block and across a cluster, without atomics or
// global memory.
//
// The sum of panel s is owned by a warp of block s % splits. The other warps that hold a part of it push
// their registers into that block's shared memory, and the owner adds them in a fixed order.
#pragma once

#include "device/cuda/numeric.cuh"
#include "device/cuda/ptx/cluster.cuh"

namespace halfbyte::cuda {

/// In each block, warp w of `kWarps` holds a part of panel w % kPanels.
template <int kWarps, int kPanels>
class ClusterSum {
 public:
  /// Called by a whole warp, before a block-wide barrier.
  __device__ void init() {
    // The owner arrives once, with the bytes that other blocks send. Senders in its own block arrive by
    // thread.
    if (lane_index() < kPanels)
      ptx::mbarrier_init(&delivered_[lane_index()], 1 + (kPartsPerBlock - 1) * kWarpThreads);
    ptx::fence_mbarrier_init();
  }

  /// Warps that hold no accumulator call this instead of `add`.
  static __device__ void stand_by() { ptx::barrier_cluster_relaxed(); }

  /// Returns whether this warp now holds the sum. It can be called once. `inbox` may be memory that the block
  /// used until now, with room for the parts that it is sent.
  template <int kCount>
  __device__ bool add(float (&values)[kCount], float4* inbox, int split, int splits, int warp) {
    constexpr int kMessageVectors = kCount / 4 * kWarpThreads;
    const int panel = warp % kPanels;
    const int owner = panel % splits;
    const int part = split * kPartsPerBlock + warp / kPanels;
    const int owner_part = owner * kPartsPerBlock;
    const int count = splits * kPartsPerBlock - 1;
    float4* messages = inbox + panel / splits * count * kMessageVectors + lane_index();
    if (part == owner_part && lane_index() == 0) {
      ptx::mbarrier_arrive_expect_tx(&delivered_[panel],
                                     (splits - 1) * kPartsPerBlock * kMessageVectors * sizeof(float4));
    }
    ptx::barrier_cluster_relaxed();  // Every inbox is free from here on.

    if (part != owner_part) {
      float4* message = messages + (part - (part > owner_part)) * kMessageVectors;
      if (split != owner) {
        send_remote(values, ptx::mapa(message, owner), ptx::mapa(&delivered_[panel], owner));
      } else if constexpr (kPartsPerBlock > 1) {
        send_local(values, message, &delivered_[panel]);  // st.async is illegal in a launch without clusters.
      }
      return false;
    }
    ptx::mbarrier_wait(&delivered_[panel], 0);
#pragma unroll 1
    for (int message = 0; message < count; ++message) {
#pragma unroll
      for (int i = 0; i < kCount / 4; ++i) {
        const float4 four = messages[message * kMessageVectors + i * kWarpThreads];
        values[4 * i] += four.x;
        values[4 * i + 1] += four.y;
        values[4 * i + 2] += four.z;
        values[4 * i + 3] += four.w;
      }
    }
    return true;
  }

 private:
  static constexpr int kPartsPerBlock = kWarps / kPanels;

  template <int kCount>
  static __device__ void send_remote(const float (&values)[kCount], std::uint32_t to, std::uint32_t barrier) {
#pragma unroll
    for (int i = 0; i < kCount / 4; ++i)
      ptx::st_async(to + i * kWarpThreads * sizeof(float4), values + 4 * i, barrier);
  }

  template <int kCount>
  static __device__ void send_local(const float (&values)[kCount], float4* to, ptx::Mbarrier* barrier) {
#pragma unroll
    for (int i = 0; i < kCount; i += 4)
      to[i / 4 * kWarpThreads] = make_float4(values[i], values[i + 1], values[i + 2], values[i + 3]);
    ptx::mbarrier_arrive(barrier);
  }

  ptx::Mbarrier delivered_[kPanels];
};

}  // namespace halfbyte::cuda
