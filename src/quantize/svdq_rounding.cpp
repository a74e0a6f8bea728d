#include <algorithm>
#include <cmath>

#include "core/tensor_checks.h"
#include "halfbyte/svdq.h"
#include "weights/code_values.h"

namespace halfbyte {
namespace {

float largest_weight(const TensorView& weight) {
  float largest = 0;
  for (std::int64_t i = 0, count = weight.elements(); i < count; ++i) {
    const float value = load_float(weight.data, weight.dtype, i);
    if (!std::isfinite(value))
      fail("weight: expected finite values, found ", value, " in row ", i / weight.shape[1]);
    largest = std::max(largest, std::abs(value));
  }
  return largest;
}

/// The smallest positive value of `dtype` that is at least `value`.
float rounded_up(float value, DType dtype) {
  const std::uint16_t bits = to_16_bits(value, dtype);
  return from_16_bits(bits == 0 || from_16_bits(bits, dtype) < value ? bits + 1 : bits, dtype);
}

}  // namespace

SvdqWeights quantize_weights(const TensorView& weight, CodeType type, DType dtype) {
  ops::check_tensor("weight", weight, {kAnySize, kAnySize}, weight.dtype, Device::cpu());
  ops::check_float("weight", weight);
  if (weight.elements() == 0)
    fail("weight: expected at least one row and column, found shape ", shape_text(weight));
  if (type == CodeType::uint4 || type == CodeType::e4m3)
    fail("type: expected int4, e2m1 or int8, found ", name_of(type));
  if (dtype != DType::float16 && dtype != DType::bfloat16)
    fail("dtype: expected float16 or bfloat16, found ", to_string(dtype));
  const std::int64_t outputs = weight.shape[0];
  const std::int64_t inputs = weight.shape[1];
  const float largest = largest_weight(weight);
  if (type == CodeType::int4 && std::isinf(round_to_dtype(largest, dtype))) {
    fail("weight: expected values that are finite in ", to_string(dtype), ", found ", largest);
  }

  SvdqWeights result{.residual = {outputs, inputs, bits_of(type), group_size_of(type, inputs)},
                     .e2m1 = type == CodeType::e2m1,
                     .dtype = dtype};
  QuantizedMatrix& matrix = result.residual;
  ActivationQuantizer quantizer{.type = type,
                                .dtype = type == CodeType::int4 ? dtype : DType::float32,
                                .by_reciprocal = type == CodeType::int4};
  std::vector<float> divisors;
  if (result.e2m1) {
    const float scale = rounded_up(largest / (kLargestE2m1 * kLargestE4m3), dtype);
    result.channel_scales.assign(outputs, scale);
    divisors.assign(inputs, scale);
    quantizer.smooth = {divisors.data(), DType::float32, {inputs}};
  }
  if (type == CodeType::int8) matrix.int8_inputs = Int8Inputs{};

  const std::int64_t row_bytes = code_bytes_of(type, inputs);
  std::vector<std::uint8_t> packed(outputs * row_bytes);
  matrix.scales.resize(outputs * matrix.groups());
  quantize_activations(weight, quantizer,
                       {type,
                        {packed.data(), DType::uint8, {outputs, row_bytes}},
                        {matrix.scales.data(), DType::float32, {outputs, matrix.groups()}}});

  // Two's complement becomes a code with half the range added.
  const int flip = result.e2m1 ? 0 : 1 << (matrix.bits - 1);
  matrix.codes.resize(outputs * inputs);
  for (std::int64_t n = 0; n < outputs; ++n) {
    for (std::int64_t k = 0; k < inputs; ++k)
      matrix.codes[n * inputs + k] = activation_code(type, &packed[n * row_bytes], k) ^ flip;
  }
  return result;
}

}  // namespace halfbyte
