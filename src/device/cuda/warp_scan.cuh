// Running sums over the lanes of a warp.
#pragma once

#include "device/cuda/numeric.cuh"

namespace halfbyte::cuda {

/// The sum of this lane's value and those of the lanes before it.
__device__ inline int warp_inclusive_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < kWarpThreads; distance *= 2) {
    const int earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += earlier;
  }
  return value;
}

}  // namespace halfbyte::cuda
