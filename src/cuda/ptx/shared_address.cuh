#pragma once

#include <cstdint>

namespace halfbyte::cuda::ptx {

/// The 32-bit address that instructions on shared memory take.
__device__ inline std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

/// The same pointer to shared memory. Without this, ptxas derives it again from a slow special register in
/// every iteration of a loop. Called by a whole warp.
template <class T>
__device__ T* computed_once(T* pointer) {
  return static_cast<T*>(__cvta_shared_to_generic(__shfl_sync(0xFFFFFFFFU, shared_address(pointer), 0)));
}

}  // namespace halfbyte::cuda::ptx
