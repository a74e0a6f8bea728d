#include <numeric>

#include "core/floats.h"
#include "core/minifloats.h"
#include "ops/gemm/reference.h"

#include <algorithm>
#include <cmath>
#include <span>
#include "ops/reference.h"

namespace halfbyte::reference {
namespace {

float largest_magnitude(std::span<const float> values) {
  float largest = 0x1p-100F;
  for (const float value : values) largest = std::max(largest, std::abs(value));
  return largest;
}

}  // namespace

std::vector<float> dequantize(const QuantizedMatrix& matrix) {
  std::vector<float> weight(matrix.out_features * matrix.in_features);
  const std::int64_t columns = matrix.columns();
  const std::int64_t groups = matrix.groups();
  const int implied_zero = matrix.offsets.empty() ? 1 << (matrix.bits - 1) : 0;
  for (std::int64_t n = 0; n < matrix.out_features; ++n) {
    for (std::int64_t c = 0; c < columns; ++c) {
      const std::int64_t input = matrix.input_order.empty() ? c : matrix.input_order[c];
      if (input < 0) continue;
      const std::int64_t group = n * groups + c / matrix.group_size;
      if (matrix.float_codes) {
        weight[n * matrix.in_features + input] = from_float_code(matrix.bits, matrix.codes[n * columns + c]) *
                                                 matrix.channel_scale(n).applied_to(matrix.scales[group]);
        continue;
      }
      const double zero = matrix.zeros.empty() ? implied_zero : matrix.zeros[group];
      const double offset = matrix.offsets.empty() ? 0 : matrix.offsets[group];
      weight[n * matrix.in_features + input] =
          static_cast<float>((matrix.codes[n * columns + c] - zero) * matrix.scales[group] + offset);
    }
  }
  return weight;
}

std::vector<double> linear(const GemmCall& call, std::span<const float> weight, std::span<const float> bias) {
  const std::int64_t inputs = call.x.shape[1];
  const std::int64_t outputs = std::ssize(weight) / inputs;
  std::vector<double> y;
  for (std::int64_t m = 0; m < call.x.shape[0]; ++m) {
    std::vector<double> x = row_of(call.x, m);
    rms_norm(x, call.norm_weight, call.norm_epsilon);
    for (double& value : x)
      value *= call.epilogue.row_scales ? static_cast<const float*>(call.epilogue.row_scales.data)[m] : 1;
    for (std::int64_t n = 0; n < outputs; ++n) {
      y.push_back(
          std::transform_reduce(x.begin(), x.end(), &weight[n * inputs], bias.empty() ? 0.0 : bias[n]));
    }
  }
  return finish(call, std::move(y)).y;
}

std::vector<float> rounded_to_fp8(std::vector<float> rows, std::int64_t columns, std::int64_t block) {
  for (std::int64_t first = 0, count = 0; first < std::ssize(rows); first += count) {
    count = std::min(block, columns - first % columns);
    const std::span values = std::span(rows).subspan(first, count);
    const float largest = largest_magnitude(values);
    for (float& value : values) value = from_e4m3(to_e4m3(value * (448 / largest))) * (largest / 448);
  }
  return rows;
}

std::vector<float> weights_in_fp8(std::vector<float> rows, std::int64_t columns) {
  for (std::int64_t first = 0; first < std::ssize(rows); first += columns) {
    const std::span values = std::span(rows).subspan(first, columns);
    const float factor = std::ldexp(1.0F, 7 - std::ilogb(largest_magnitude(values)));
    for (float& value : values) value = from_e4m3(to_e4m3(from_float16(to_float16(value * factor)))) / factor;
  }
  return rows;
}

}  // namespace halfbyte::reference
