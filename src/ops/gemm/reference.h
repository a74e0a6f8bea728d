#pragma once

#include <cstdint>
#include <vector>

#include "ops/act_quant/reference.h"
#include "ops/gemm/call.h"

namespace halfbyte::reference {

/// W[N, K], each weight rounded once to float32.
std::vector<float> dequantize(const QuantizedMatrix& matrix);

/// `weight` is W[N, K]. `bias` is empty or has N values.
std::vector<double> linear(const LinearCall& call, std::span<const float> weight,
                           std::span<const float> bias = {});

/// z [M, N], and for each element the root of the sum of its squared terms, which rounding errors go by.
struct ScaledSums {
  std::vector<double> values;
  std::vector<double> residual_norms;
  std::vector<double> low_rank_norms;
};

/// Rows are independent, so the call may hold any sample of them. On the int8 route of 4-bit weights, whose
/// blocks are a back end's own affair, the activations are not rounded.
ScaledSums scaled_sums(const ScaledCall& call, const SvdqWeights& weights, Activations route);

struct ScaledOutputs {
  std::vector<double> y;  ///< With a `Requantization`: what it rounds and passes to `quantize`.
  std::vector<double> pool;
  std::vector<double> sums;
};

/// Applies the call's epilogue or ending to z [M, N].
ScaledOutputs finish(const ScaledCall& call, std::vector<double> z);

/// Seeded weights whose standard deviation is near 1 / sqrt(K), with a bias. Codes cover their whole range.
/// 4-bit layers are smoothed, and NVFP4 ones have channel scales. The format's route is not read.
SvdqWeights random_svdq_weights(const ScaledFormat& format, std::uint64_t seed);

/// A branch about half as large as those weights.
LowRank random_low_rank(std::int64_t outputs, std::int64_t inputs, std::int64_t rank, std::uint64_t seed);

}  // namespace halfbyte::reference
