#pragma once

namespace halfbyte::cuda {

/// Calls `function.operator()<kBits>()` for 4, 8 or 16 bits.
template <class Function>
void with_bits(int bits, Function function) {
  if (bits == 4) return function.template operator()<4>();
  if (bits == 8) return function.template operator()<8>();
  function.template operator()<16>();
}

#ifdef __CUDACC__
/// The same, as a branch within a kernel.
template <class Function>
__device__ __forceinline__ void branch_on_bits(int bits, Function function) {
  if (bits == 4) return function.template operator()<4>();
  if (bits == 8) return function.template operator()<8>();
  function.template operator()<16>();
}
#endif

}  // namespace halfbyte::cuda
