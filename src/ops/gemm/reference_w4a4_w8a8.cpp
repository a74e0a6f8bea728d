#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/gemm/reference.h"
#include "ops/reference.h"
#include "weights/code_values.h"

namespace halfbyte::reference {
namespace {

/// One row as the two products see it.
struct Operand {
  std::vector<double> residual;
  std::vector<double> low_rank;
};

Operand decode(const ActivationCodes& codes, std::int64_t row, std::int64_t width, int zero) {
  const auto* bytes = static_cast<const std::uint8_t*>(codes.codes.data) + row * codes.codes.strides[0];
  const std::vector<double> scales = row_of(codes.scales, row);
  Operand operand{{}, row_of(codes.low_rank, row)};
  for (std::int64_t k = 0; k < width; ++k) {
    const double value = activation_value(codes.type, activation_code(codes.type, bytes, k));
    operand.residual.push_back((value - zero) * scales[k / group_size_of(codes.type, width)]);
  }
  return operand;
}

void apply_adaptive_norm(const GemmCall& call, std::int64_t row, std::vector<double>& x) {
  const AdaptiveNorm& norm = call.adaptive_norm;
  const std::int64_t item = row / (call.rows() / norm.scale.shape[0]);
  const std::vector<double> scale = row_of(norm.scale, item);
  const std::vector<double> shift = row_of(norm.shift, item);
  const auto count = static_cast<double>(x.size());
  const double mean = std::reduce(x.begin(), x.end()) / count;
  for (double& value : x) value -= mean;
  const double deviation = std::sqrt(dot(x, x) / count + norm.epsilon);
  const auto r = [&](double value) { return round_to_dtype(static_cast<float>(value), call.x.dtype); };
  for (std::size_t k = 0; k < x.size(); ++k) x[k] = r(r(x[k] / deviation) * scale[k] + shift[k]);
}

Operand operand_of(const GemmCall& call, std::int64_t row, const SvdqWeights& weights,
                   const LinearFormat& format) {
  const std::int64_t width = format.in_features;
  const Int8Inputs int8 = weights.residual.int8_inputs.value_or(Int8Inputs{});
  if (!call.x) return decode(call.codes, row, width, int8.zero);

  std::vector<double> x = read(call.x, row * call.x.strides[0], width);
  rms_norm(x, call.norm_weight, call.norm_epsilon);
  if (call.adaptive_norm.scale) apply_adaptive_norm(call, row, x);
  const float shift = format.shifted ? SvdqWeights::kShift : 0;
  Operand operand;
  if (format.takes_codes()) {
    const std::vector<float> values(x.begin(), x.end());
    const ActivationQuantizer quantizer{
        .type = format.input_type(),
        .dtype = format.weight_type() == CodeType::int8 ? DType::float32 : format.dtype,
        .shift = shift,
        .smooth = weights.smooth.empty() ? TensorView()
                                         : TensorView(weights.smooth.data(), DType::float32, {width}),
        .int8 = int8};
    operand =
        decode(quantize({values.data(), DType::float32, {1, width}}, quantizer).view(), 0, width, int8.zero);
  } else {
    for (std::int64_t k = 0; k < width; ++k) {
      operand.residual.push_back((x[k] + shift) / (weights.smooth.empty() ? 1 : weights.smooth[k]));
    }
  }
  operand.low_rank.resize(format.rank);
  for (std::int64_t r = 0; r < format.rank; ++r) {
    for (std::int64_t k = 0; k < width; ++k) {
      operand.low_rank[r] += x[k] * round_to_dtype(weights.low_rank.down[r * width + k], format.dtype);
    }
  }
  return operand;
}

std::vector<double> residual_row(const SvdqWeights& weights, const LinearFormat& format, std::int64_t n) {
  const QuantizedMatrix& matrix = weights.residual;
  const auto scales = std::span(matrix.scales).subspan(n * matrix.groups(), matrix.groups());
  float largest = 0;
  for (const float scale : scales) largest = std::max(largest, std::abs(scale));
  const double channel_scale = weights.channel_scales.empty() ? 1 : weights.channel_scales[n];

  std::vector<double> row(format.in_features);
  for (std::int64_t k = 0; k < format.in_features && largest > 0; ++k) {
    const float value = weight_value(format.weight_type(), matrix.codes[n * format.in_features + k]);
    const float scale = scales[k / matrix.group_size];
    if (format.compute == Activations::fp8) {
      constexpr float kLargest = LinearFormat::kFp8LargestScale;
      row[k] =
          channel_scale * from_e4m3(to_e4m3(value * (scale * (kLargest / largest)))) * largest / kLargest;
    } else {
      row[k] = channel_scale * value * scale;
    }
  }
  return row;
}

std::vector<double> up_row(const SvdqWeights& weights, std::span<const float> rank_scales, std::int64_t n) {
  std::vector<double> row(weights.low_rank.rank);
  for (std::size_t r = 0; r < row.size(); ++r) {
    const double scale = rank_scales.empty() ? 1 : rank_scales[r / LowRank::kRanksPerScale];
    row[r] = scale * round_to_dtype(weights.low_rank.up[n * row.size() + r], weights.dtype);
  }
  return row;
}

/// Adds the products to `sum`, and returns their norm.
double add_terms(const std::vector<double>& a, const std::vector<double>& b, double& sum) {
  double total = 0;
  double squares = 0;
  for (std::size_t i = 0; i < a.size(); ++i) {
    const double term = a[i] * b[i];
    total += term;
    squares += term * term;
  }
  sum += total;
  return std::sqrt(squares);
}

}  // namespace

SvdqAccumulators svdq_accumulators(const GemmCall& call, const SvdqWeights& weights, Activations compute) {
  const LinearFormat format = svdq_format(weights, compute);
  std::vector<Operand> rows(call.rows());
  for (std::int64_t m = 0; m < call.rows(); ++m) rows[m] = operand_of(call, m, weights, format);

  const std::vector<double> zeros(call.rows() * format.out_features);
  SvdqAccumulators z{zeros, zeros, zeros};
  for (std::int64_t n = 0; n < format.out_features; ++n) {
    const std::vector<double> residual = residual_row(weights, format, n);
    const std::vector<double> up = up_row(weights, call.rank_scales, n);
    for (std::int64_t m = 0; m < call.rows(); ++m) {
      const std::int64_t i = m * format.out_features + n;
      z.values[i] = weights.bias.empty() ? 0 : weights.bias[n];
      z.residual_norms[i] = add_terms(rows[m].residual, residual, z.values[i]);
      z.low_rank_norms[i] = add_terms(rows[m].low_rank, up, z.values[i]);
    }
  }
  return z;
}

}  // namespace halfbyte::reference
