#pragma once

#include <cstdint>

namespace halfbyte::cuda::ptx {

/// The 32-bit address that instructions on shared memory take.
__device__ inline std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

// Both return the same pointer to shared memory, and are called by a whole warp. The shuffle hides where it
// came from: ptxas would otherwise save a register by deriving it again in every iteration of a loop.

/// For a pointer that is the same in all lanes.
template <class T>
__device__ T* computed_once(T* pointer) {
  return static_cast<T*>(__cvta_shared_to_generic(__shfl_sync(0xFFFFFFFFU, shared_address(pointer), 0)));
}

template <class T>
__device__ T* computed_once_per_lane(T* pointer) {
  return static_cast<T*>(
      __cvta_shared_to_generic(__shfl_sync(0xFFFFFFFFU, shared_address(pointer), threadIdx.x)));
}

}  // namespace halfbyte::cuda::ptx
