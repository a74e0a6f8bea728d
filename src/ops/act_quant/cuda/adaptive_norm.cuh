// The arithmetic of an `AdaptiveNorm`.
#pragma once

#include "ops/act_quant/cuda/values.cuh"

namespace halfbyte::cuda::act_quant {

/// Eight values of a row with this mean. `factor` is 1 / sqrt(variance + epsilon).
template <class T>
__device__ uint4 modulated(Eight x, float mean, float factor, uint4 scale, uint4 shift) {
  const float offset = -mean * factor;
  x.update([&](float value, int) { return fmaf(value, factor, offset); });
  const uint4 normed = pack<T>(x);
  const auto pair = [](std::uint32_t a, std::uint32_t b, std::uint32_t c) {
    return bit_cast<std::uint32_t>(__hfma2(bit_cast<Pair<T>>(a), bit_cast<Pair<T>>(b), bit_cast<Pair<T>>(c)));
  };
  return {pair(normed.x, scale.x, shift.x), pair(normed.y, scale.y, shift.y),
          pair(normed.z, scale.z, shift.z), pair(normed.w, scale.w, shift.w)};
}

}  // namespace halfbyte::cuda::act_quant
