#pragma once

#include <cstdint>
#include <vector>

#include "ops/act_quant/reference.h"
#include "ops/gemm/call.h"

namespace halfbyte::reference {

/// W[N, K], each weight rounded once to float32.
std::vector<float> dequantize(const QuantizedMatrix& matrix);

/// `weight` is W[N, K]. `bias` is empty or has N values.
std::vector<double> linear(const GemmCall& call, std::span<const float> weight,
                           std::span<const float> bias = {});

/// z [M, N], and for each element the root of the sum of its squared terms, which rounding errors go by.
struct SvdqAccumulators {
  std::vector<double> values;
  std::vector<double> residual_norms;
  std::vector<double> low_rank_norms;
};

/// Rows are independent, so the call may hold any sample of them. On the int8 compute type of 4-bit weights,
/// whose blocks are a back end's own affair, the activations are not rounded.
SvdqAccumulators svdq_accumulators(const GemmCall& call, const SvdqWeights& weights, Activations compute);

struct EpilogueOutputs {
  std::vector<double> y;  ///< With a `Requantization`: what it rounds and passes to `quantize`.
  std::vector<double> pool;
  std::vector<double> sums;
};

/// Applies the call's epilogue to z [M, N].
EpilogueOutputs finish(const GemmCall& call, std::vector<double> z);

/// Rows of `columns` inputs as the FP8 kernels have them: E4M3, with a scale for each `block` that takes the
/// largest to 448. A block has 128 inputs with FP8 weights, and a whole row with 4-bit ones.
std::vector<float> rounded_to_fp8(std::vector<float> rows, std::int64_t columns, std::int64_t block);

/// Rows of unpacked 4-bit weights as those kernels have them: float16, and then E4M3, under a power of two.
std::vector<float> weights_in_fp8(std::vector<float> rows, std::int64_t columns);

}  // namespace halfbyte::reference
