// 16-bit floats by template parameter, and reductions within a warp.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "halfbyte/error.h"
#include "halfbyte/tensor.h"

namespace halfbyte::cuda {

inline constexpr int kWarpThreads = 32;
inline constexpr unsigned kAllLanes = 0xFFFFFFFFU;

template <class T>
using Pair = std::conditional_t<std::is_same_v<T, half>, half2, nv_bfloat162>;

template <class T>
inline constexpr DType kDtypeOf = std::is_same_v<T, half> ? DType::float16 : DType::bfloat16;

/// Calls `function.operator()<T>()` with the device type of a 16-bit `dtype`.
template <class Function>
void with_type(DType dtype, Function function) {
  if (dtype == DType::float16) {
#ifdef HALFBYTE_ONLY_BFLOAT16
    throw UnsupportedError("dtype: this build, which is only for checking, has no float16 kernels");
#else
    function.template operator()<half>();
#endif
  } else {
    function.template operator()<nv_bfloat16>();
  }
}

template <class To, class From>
__device__ To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

template <class T>
__device__ std::uint32_t pack_pair(float low, float high) {
  if constexpr (std::is_same_v<T, half>) {
    return bit_cast<std::uint32_t>(__floats2half2_rn(low, high));
  } else {
    return bit_cast<std::uint32_t>(__floats2bfloat162_rn(low, high));
  }
}

template <class T>
__device__ float2 unpack_pair(std::uint32_t bits) {
  if constexpr (std::is_same_v<T, half>) {
    return __half22float2(bit_cast<half2>(bits));
  } else {
    return make_float2(__uint_as_float(bits << 16), __uint_as_float(bits & 0xFFFF0000U));
  }
}

__device__ inline int lane_index() { return static_cast<int>(threadIdx.x) % kWarpThreads; }

/// The shuffle tells the compiler that the value is the same across the warp.
__device__ inline int warp_index() {
  return __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x) / kWarpThreads, 0);
}

/// Over each run of `kLanes` lanes; all of them get the result.
template <int kLanes = kWarpThreads>
__device__ float warp_sum(float value) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

template <int kLanes = kWarpThreads>
__device__ float warp_max(float value) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2)
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, distance));
  return value;
}

}  // namespace halfbyte::cuda
