#include <cmath>

#include "core/arithmetic.h"
#include "core/check_number.h"
#include "ops/gemm/checks.h"
#include "weights/code_values.h"
#include "weights/matrix.h"

namespace halfbyte::ops {
namespace {

/// With more, the int32 sum of a W8A8 layer could overflow.
constexpr std::int64_t kMostInt8Inputs = 1 << 16;

void check_values(const char* name, std::span<const float> values, std::int64_t count,
                  DType dtype = DType::float32) {
  if (std::ssize(values) != count) fail(name, ": expected ", count, " values, found ", values.size());
  for (const float value : values) {
    if (!std::isfinite(round_to_dtype(value, dtype))) {
      fail(name, ": expected values that are finite in ", to_string(dtype), ", found ", value);
    }
  }
}

void check_residual(const SvdqWeights& weights) {
  const QuantizedMatrix& matrix = weights.residual;
  layouts::validate(matrix);
  if (matrix.float_codes) fail("residual: expected no float_codes, since `e2m1` says what the codes are");
  if (!matrix.zeros.empty() || !matrix.offsets.empty() || !matrix.input_order.empty()) {
    fail("residual: expected a symmetric matrix without an input order, found ",
         matrix.input_order.empty() ? "zeros or offsets" : "an input order");
  }
  if (matrix.int8_inputs) {
    if (weights.e2m1) fail("e2m1: expected false in a W8A8 layer, found true");
    if (matrix.in_features > kMostInt8Inputs) {
      fail<UnsupportedError>("in_features: a W8A8 layer has at most ", kMostInt8Inputs, ", not ",
                             matrix.in_features);
    }
    return;
  }
  const std::int64_t group =
      group_size_of(weights.e2m1 ? CodeType::e2m1 : CodeType::int4, matrix.in_features);
  if (matrix.bits != 4 || matrix.group_size != group) {
    fail("residual: expected 4 bits in groups of ", group, ", or int8_inputs, found ", matrix.bits,
         " bits in groups of ", matrix.group_size);
  }
}

}  // namespace

void check_weights(const SvdqWeights& weights) {
  if (weights.dtype != DType::float16 && weights.dtype != DType::bfloat16) {
    fail("dtype: expected float16 or bfloat16, found ", to_string(weights.dtype));
  }
  check_residual(weights);
  const LinearFormat format = svdq_format(weights, Activations::floating);
  if (format.shifted && format.weight_type() != CodeType::int4) {
    fail("shifted: expected int4 weights, found ", name_of(format.weight_type()));
  }
  if (!weights.channel_scales.empty())
    check_values("channel_scales", weights.channel_scales, format.out_features);
  if (!weights.bias.empty()) check_values("bias", weights.bias, format.out_features);
  if (!weights.smooth.empty()) check_values("smooth", weights.smooth, format.in_features);
  for (const float factor : weights.smooth) {
    if (!std::isnormal(factor)) fail("smooth: expected factors that can be divided by, found ", factor);
  }
  check_low_rank(weights.low_rank, format);
}

void check_low_rank(const LowRank& low_rank, const LinearFormat& format) {
  check_range("rank", low_rank.rank, 0, LowRank::kMaxRank);
  check_values("down", low_rank.down, low_rank.rank * format.in_features, format.dtype);
  check_values("up", low_rank.up, format.out_features * low_rank.rank, format.dtype);
}

void check_rank_scales(std::span<const float> scales, std::int64_t rank) {
  check_values("rank_scales", scales, ceil_div(rank, LowRank::kRanksPerScale));
}

}  // namespace halfbyte::ops
