// Between `SvdqWeights` and the arrays of ops/gemm/cuda/w4a4_w8a8/layout.h, on the host.
#pragma once

#include <cstdint>
#include <vector>

#include "ops/gemm/cuda/output.h"
#include "ops/gemm/cuda/w4a4_w8a8/layout.h"

namespace halfbyte::cuda::act_quant {

struct PackedResidual {
  std::vector<std::uint8_t> codes;

  /// Each channel's are multiplied by 2^exponent, which brings the largest near 100. So scales of any
  /// magnitude fit float16, and so do their products with codes.
  std::vector<std::uint16_t> scales;
  std::vector<int> exponents;
  bool exact_scales = true;

  std::vector<float> factors;  ///< What a channel's scales are multiplied by when its codes are widened.
  std::vector<ChannelAffine> affine;

  /// What the zero of int8 inputs adds to each channel's sum. Empty if it is 0.
  std::vector<std::int32_t> zero_terms;
};

PackedResidual pack_residual(const SvdqWeights& weights, const LinearFormat& format);

/// Fills the codes of `matrix`, and its scales if it has none, from `codes`, `scales` and `exponents`.
void unpack_residual(const PackedResidual& packed, const LinearFormat& format, QuantizedMatrix& matrix);

/// In the layer's `dtype`.
struct PackedLowRank {
  std::vector<std::uint16_t> down;  ///< [rank, columns]
  std::vector<std::uint16_t> up;    ///< [rows, padded_rank(rank)]
};

PackedLowRank pack_low_rank(const LowRank& low_rank, const LinearFormat& format);
LowRank unpack_low_rank(const PackedLowRank& packed, const LinearFormat& format);

}  // namespace halfbyte::cuda::act_quant
