#pragma once

#include <cstdint>
#include <vector>

#include "halfbyte/quantized_matrix.h"
#include "halfbyte/tensor.h"

namespace halfbyte {

/// The matrix up * down, on the host.
struct LowRank {
  static constexpr int kRanksPerScale = 16;
  static constexpr int kMaxRank = 1024;

  std::int64_t rank = 0;
  std::vector<float> down;  ///< [rank, K]
  std::vector<float> up;    ///< [N, rank]
};

/// The one plain description of an SVDQuant or W8A8 layer, on the host:
///
///     y = ((x + shift) / smooth) * residual^T * channel_scales + bias + (x * down^T) * up^T
struct SvdqWeights {
  /// What is added to the inputs of a layer that follows a GELU, so that they are never negative.
  static constexpr float kShift = 11.0F / 64;

  /// Symmetric, and without an input order. INT4 has 4 bits in groups of 64, NVFP4 has 4 bits in groups of
  /// 16, and W8A8 has `int8_inputs`.
  QuantizedMatrix residual;
  bool e2m1 = false;  ///< NVFP4: the residual's codes are E2M1 numbers, not integers.

  std::vector<float> channel_scales;  ///< [N], or empty for ones.
  std::vector<float> smooth;          ///< [K], or empty for ones.
  std::vector<float> bias;            ///< [N], or empty for zeros.
  bool shifted = false;  ///< INT4 only: the shift is `kShift`, and 4-bit activations are unsigned.
  LowRank low_rank;

  /// float16 or bfloat16. The low-rank matrices and the steps of the 4-bit quantizers are rounded to it. On a
  /// GPU the activations have this type, unless the layer is W8A8 of rank 0, which takes both.
  DType dtype = DType::bfloat16;
};

}  // namespace halfbyte
