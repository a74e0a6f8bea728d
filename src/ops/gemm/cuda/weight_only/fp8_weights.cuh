// Unpacked 4-bit weights as E4M3 operands.
//
// A weight is unpacked to float16 with its group's scale, and rounded again. So one main loop has no scales
// on its sums, whatever the groups and zeros are. E4M3 has four significant bits, which costs 2.6%, and 14
// binades, which cover a channel's groups.
#pragma once

#include <cuda_fp8.h>

#include "ops/gemm/cuda/weight_only/unpack.cuh"

namespace halfbyte::cuda {

/// The A operands of 64 columns, in the order that `fp8_place` gives.
using Fp8Fragments = std::uint32_t[kHalfTileSteps / 2][4];

/// Takes the largest weight that a channel can have to 240, or with E2M1 codes to 360.
HALFBYTE_HOST_DEVICE constexpr float fp8_weight_factor(Codes codes, int channel) {
  return codes == Codes::floats ? 0x1p4F : 0x1p12F / static_cast<float>(code_unit(4, channel));
}

template <Codes kCodes>
__device__ void round_weights(const Fragments& wide, Fp8Fragments& narrow) {
#pragma unroll
  for (int i = 0; i < 2 * kHalfTileSteps; ++i) {
    const half2 factor = __float2half2_rn(fp8_weight_factor(kCodes, i % 2));
    const auto codes = [&](int part) -> std::uint32_t {
      return __nv_cvt_halfraw2_to_fp8x2(__hmul2(bit_cast<half2>(wide[i / 2][i % 2 + 2 * part]), factor),
                                        __NV_SATFINITE, __NV_E4M3);
    };
    narrow[i / 4][i % 4] = codes(0) | codes(1) << 16;
  }
}

}  // namespace halfbyte::cuda
