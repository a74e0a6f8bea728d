// SVDQuant: smoothing moves the activations' outliers into the weights, a low-rank branch takes them out of
// the weights again, and what is left is rounded.
#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "core/arithmetic.h"
#include "core/check_number.h"
#include "core/tensor_checks.h"
#include "halfbyte/svdq.h"
#include "quantize/svd.h"
#include "weights/code_values.h"

namespace halfbyte {
namespace {

using quantize::DenseGemm;
using quantize::FloatMatrix;
using quantize::for_each_row;

constexpr std::array kStrengths{0.3F, 0.5F, 0.7F, 0.9F};

/// The samples that the strengths are compared on.
constexpr std::int64_t kMostTrialRows = 512;

FloatMatrix checked_matrix(const char* name, const TensorView& tensor, std::int64_t columns) {
  ops::check_matrix(name, tensor, {kAnySize, columns}, tensor.dtype, Device::cpu());
  ops::check_float(name, tensor);
  if (tensor.elements() == 0)
    fail(name, ": expected at least one row and column, found shape ", shape_text(tensor));
  FloatMatrix matrix(tensor);
  if (!matrix.is_finite()) fail(name, ": expected finite values, found an infinity or a NaN");
  return matrix;
}

void check_options(const SvdqOptions& options, bool has_samples) {
  if (options.type != CodeType::int4 && options.type != CodeType::e2m1)
    fail("type: expected int4 or e2m1, found ", name_of(options.type));
  if (options.shifted && options.type != CodeType::int4)
    fail("shifted: expected int4 weights, found ", name_of(options.type));
  if (options.dtype != DType::float16 && options.dtype != DType::bfloat16)
    fail("dtype: expected float16 or bfloat16, found ", to_string(options.dtype));
  check_range("rank", options.rank, 0, LowRank::kMaxRank);
  if (!options.smoothing) return;
  if (!(*options.smoothing >= 0 && *options.smoothing <= 1))
    fail("smoothing: expected 0 to 1, found ", *options.smoothing);
  if (!has_samples) fail("samples: expected some for smoothing, found no tensor");
}

/// The largest magnitude in each column, among every `row_step`-th row. A column that happens to be idle is
/// not trusted to stay so.
std::vector<float> column_peaks(const FloatMatrix& matrix, float shift, std::int64_t row_step = 1) {
  std::vector<float> peaks(matrix.columns());
  for (std::int64_t i = 0; i < matrix.rows(); i += row_step) {
    const std::span<const float> row = matrix[i];
    for (std::size_t k = 0; k < row.size(); ++k) peaks[k] = std::max(peaks[k], std::abs(row[k] + shift));
  }
  const float least = std::max(std::ranges::max(peaks) * 1e-4F, 1e-20F);
  for (float& peak : peaks) peak = std::max(peak, least);
  return peaks;
}

/// input_peaks^strength / weight_peaks^(1 - strength), scaled to a geometric mean of 1.
std::vector<float> smoothing_factors(const std::vector<float>& input_peaks,
                                     const std::vector<float>& weight_peaks, float strength, DType dtype) {
  std::vector<float> factors(input_peaks.size());
  double mean = 0;
  for (std::size_t k = 0; k < factors.size(); ++k) {
    factors[k] = strength * std::log(input_peaks[k]) - (1 - strength) * std::log(weight_peaks[k]);
    mean += factors[k] / static_cast<double>(factors.size());
  }
  for (float& factor : factors) factor = round_to_dtype(static_cast<float>(std::exp(factor - mean)), dtype);
  return factors;
}

/// Takes the branch, as it is once rounded, out of the smoothed weights.
LowRank extract_branch(FloatMatrix& smoothed, const std::vector<float>& smooth, const SvdqOptions& options) {
  const std::int64_t rank = options.rank;
  if (rank == 0) return {};
  FloatMatrix directions = quantize::leading_directions(smoothed, rank);
  LowRank branch{rank, {}, std::vector<float>(smoothed.rows() * rank)};
  const TensorView up(branch.up.data(), DType::float32, {smoothed.rows(), rank});
  DenseGemm(directions.view(), Device::cpu()).run(smoothed.view(), up);
  for (float& value : branch.up) value = round_to_dtype(value, options.dtype);

  // The branch reads x before the smoothing.
  for (std::int64_t r = 0; r < rank; ++r) {
    for (std::int64_t k = 0; k < smoothed.columns(); ++k) {
      branch.down.push_back(round_to_dtype(directions[r][k] / smooth[k], options.dtype));
      directions[r][k] = -branch.down.back() * smooth[k];
    }
  }
  DenseGemm(quantize::transpose(directions.view()).view(), Device::cpu()).add(up, smoothed.view());
  if (!smoothed.is_finite())
    fail("weight: expected a low-rank branch that is finite in ", to_string(options.dtype),
         ", found a larger one");
  return branch;
}

/// The bias takes back what the shift adds through the rounded weights.
void cancel_shift(SvdqWeights& layer) {
  const FloatMatrix residual = quantize::dequantize(layer.residual);
  for_each_row(residual.rows(), 4 * residual.columns(), [&](std::int64_t n) {
    double sum = 0;
    for (std::int64_t k = 0; k < residual.columns(); ++k) sum += residual[n][k] / layer.smooth[k];
    layer.bias[n] -= static_cast<float>(SvdqWeights::kShift * sum);
  });
}

/// NVFP4 activations have no scale for the whole tensor. A power of two, moved from the smoothing to the
/// channel scales, puts the largest input at 128 to 256, a tenth of what its group's E4M3 scale can reach.
void centre_inputs(SvdqWeights& layer, const std::vector<float>& input_peaks) {
  float peak = 0;
  for (std::size_t k = 0; k < input_peaks.size(); ++k)
    peak = std::max(peak, input_peaks[k] / layer.smooth[k]);
  const int exponent = std::clamp(std::ilogb(peak) - 7, -12, 12);
  for (float& factor : layer.smooth) factor = std::ldexp(factor, exponent);
  for (float& scale : layer.channel_scales) scale = std::ldexp(scale, exponent);
}

struct DenseLayer {
  SvdqWeights quantize_with(std::vector<float> smooth) const {
    FloatMatrix residual = weight;
    for_each_row(residual.rows(), residual.columns(), [&](std::int64_t n) {
      const std::span<float> row = residual[n];
      for (std::size_t k = 0; k < row.size(); ++k) row[k] *= smooth[k];
    });
    LowRank branch = extract_branch(residual, smooth, options);
    SvdqWeights layer = quantize_weights(residual.view(), options.type, options.dtype);
    layer.smooth = std::move(smooth);
    layer.bias = bias;
    layer.shifted = options.shifted;
    layer.low_rank = std::move(branch);
    if (layer.shifted) cancel_shift(layer);
    if (layer.e2m1 && !input_peaks.empty()) centre_inputs(layer, input_peaks);
    for (float& value : layer.bias) value = round_to_dtype(value, options.dtype);
    return layer;
  }

  SvdqWeights unsmoothed() const { return quantize_with(std::vector<float>(weight.columns(), 1)); }

  SvdqWeights smoothed_by(const std::vector<float>& peaks, float strength) const {
    return quantize_with(smoothing_factors(peaks, column_peaks(weight, 0), strength, options.dtype));
  }

  float shift() const { return options.shifted ? SvdqWeights::kShift : 0; }

  FloatMatrix weight;
  std::vector<float> bias;
  SvdqOptions options;
  std::vector<float> input_peaks;  ///< Empty without samples.
};

/// The squared error of the int4 compute type.
double trial_error(const SvdqWeights& layer, const TensorView& x, const FloatMatrix& exact) {
  const FloatMatrix y(exact.rows(), exact.columns());
  SvdqLinear(layer, {.activations = Activations::int4}).run(x, y.view());
  double sum = 0;
  for (std::int64_t m = 0; m < y.rows(); ++m) {
    for (std::int64_t n = 0; n < y.columns(); ++n) sum += std::pow(double{y[m][n]} - exact[m][n], 2);
  }
  return std::isnan(sum) ? std::numeric_limits<double>::infinity() : sum;
}

/// Nothing if no smoothing is best. The even rows smooth and the odd ones judge: on the rows that it was
/// taken from, smoothing seems to help even where outliers wander from channel to channel and it does harm.
std::optional<float> best_strength(const DenseLayer& dense, const FloatMatrix& samples) {
  const std::int64_t odd_rows = samples.rows() / 2;
  if (odd_rows == 0) return std::nullopt;
  const std::int64_t step = ceil_div(odd_rows, kMostTrialRows);
  TensorView x = samples.view().slice(0, 1, odd_rows / step);
  x.strides[0] *= 2 * step;
  const FloatMatrix exact(x.shape[0], dense.weight.rows());
  DenseGemm(dense.weight.view(), Device::cpu(), dense.bias).run(x, exact.view());

  const std::vector<float> peaks = column_peaks(samples, dense.shift(), 2);
  std::optional<float> best;
  double least_error = trial_error(dense.unsmoothed(), x, exact);
  for (const float strength : kStrengths) {
    const double error = trial_error(dense.smoothed_by(peaks, strength), x, exact);
    if (error >= least_error) continue;
    least_error = error;
    best = strength;
  }
  return best;
}

}  // namespace

SvdqWeights quantize_svdq(const TensorView& weight, const TensorView& bias, const TensorView& samples,
                          const SvdqOptions& options) {
  check_options(options, static_cast<bool>(samples));
  DenseLayer dense{checked_matrix("weight", weight, kAnySize), std::vector<float>(weight.shape[0]), options};
  if (bias) {
    ops::check_tensor("bias", bias, {weight.shape[0]}, bias.dtype, Device::cpu());
    ops::check_float("bias", bias);
    dense.bias = to_floats(bias);
    if (!std::ranges::all_of(dense.bias, [](float value) { return std::isfinite(value); }))
      fail("bias: expected finite values, found an infinity or a NaN");
  }
  if (!samples) return dense.unsmoothed();

  const FloatMatrix inputs = checked_matrix("samples", samples, weight.shape[1]);
  dense.input_peaks = column_peaks(inputs, dense.shift());
  const std::optional<float> strength = options.smoothing ? options.smoothing : best_strength(dense, inputs);
  return strength ? dense.smoothed_by(dense.input_peaks, *strength) : dense.unsmoothed();
}

}  // namespace halfbyte
