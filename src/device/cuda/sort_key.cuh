// An integer that sorts as a float does, and back.
#pragma once

#include <cstdint>

namespace halfbyte::cuda {

__device__ inline std::uint32_t sort_key(float value) {
  const std::uint32_t bits = __float_as_uint(value + 0.0F);  // The sum turns -0 into 0.
  return bits >> 31 ? ~bits : bits | 0x80000000U;
}

__device__ inline float from_sort_key(std::uint32_t key) {
  return __uint_as_float(key >> 31 ? key & 0x7FFFFFFFU : ~key);
}

}  // namespace halfbyte::cuda
