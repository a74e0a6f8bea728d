// The threads that share a row of logits: on Hopper a cluster of eight blocks, and elsewhere one larger
// block. Their number does not depend on the batch, and so neither does the order of a sum.
#pragma once

#include <cstdint>

#include "device/cuda/launch.h"
#include "device/cuda/numeric.cuh"
#include "device/cuda/ptx/cluster.cuh"

namespace halfbyte::cuda {

inline constexpr int kLoneBlockThreads = 1024;
inline constexpr int kTeamBlocks = 8;
inline constexpr int kTeamBlockThreads = 512;

inline Grid row_teams(Device device, std::int64_t rows) {
  if (!gpu_info(device).hopper_kernels) return {dim3(rows), kLoneBlockThreads};
  return {dim3(rows * kTeamBlocks), kTeamBlockThreads, 0, kTeamBlocks};
}

struct Candidate {
  float score = -INFINITY;
  int index = INT32_MAX;

  __device__ Candidate better(Candidate other) const {
    return other.score > score || (other.score == score && other.index < index) ? other : *this;
  }
};

/// The whole team calls the constructor, `meet`, `best` and `sum`.
class RowTeam {
 public:
  __device__ RowTeam() {
    if constexpr (ptx::kHasClusters) {
      if (blocks() > 1) ptx::barrier_cluster_relaxed();  // A block must have begun before it is written to.
    }
  }

  static __device__ int blocks() {
    return ptx::kHasClusters && blockDim.x == kTeamBlockThreads ? kTeamBlocks : 1;
  }
  static __device__ int threads() { return blocks() * blockDim.x; }
  static __device__ int row() { return blockIdx.x / blocks(); }
  static __device__ int thread() { return blockIdx.x % blocks() * blockDim.x + threadIdx.x; }

  static __device__ void meet() {
    if constexpr (ptx::kHasClusters) {
      if (blocks() > 1) return ptx::barrier_cluster();
    }
    __syncthreads();
  }

  /// Another block's memory may be used only before the team's last meeting.
  template <class T>
  static __device__ T* in_block(T* local, int block) {
    if constexpr (ptx::kHasClusters) {
      if (blocks() > 1) return ptx::in_block(local, block);
    }
    return local;
  }

  __device__ Candidate best(Candidate own) {
    return reduce(own, [](Candidate a, Candidate b) { return a.better(b); });
  }
  __device__ float sum(float own) {
    return reduce({own}, [](Candidate a, Candidate b) { return Candidate{a.score + b.score}; }).score;
  }

 private:
  /// In a fixed order. Two sets of slots alternate, so that one meeting is enough.
  template <class Combine>
  __device__ Candidate reduce(Candidate value, Combine combine) {
    const auto across_warp = [&] {
#pragma unroll
      for (int distance = kWarpThreads / 2; distance > 0; distance /= 2) {
        value = combine(value, {__shfl_xor_sync(kAllLanes, value.score, distance),
                                __shfl_xor_sync(kAllLanes, value.index, distance)});
      }
    };
    int2* slots = slots_of(turn_ ^= 1);
    across_warp();
    if (lane_index() < blocks())
      *in_block(slots + thread() / kWarpThreads, lane_index()) = bit_cast<int2>(value);
    meet();
    value = bit_cast<Candidate>(slots[lane_index()]);
    for (int warp = lane_index() + kWarpThreads; warp < threads() / kWarpThreads; warp += kWarpThreads)
      value = combine(value, bit_cast<Candidate>(slots[warp]));
    across_warp();
    return value;
  }

  static __device__ int2* slots_of(int turn) {
    __shared__ int2 slots[2][kTeamBlocks * kTeamBlockThreads / kWarpThreads];
    return slots[turn];
  }

  int turn_ = 0;
};

}  // namespace halfbyte::cuda
