// Errors of the outputs are worked out from the second moments, so no trial touches the tokens again.
#include "quantize/awq.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "core/arithmetic.h"
#include "quantize/factors.h"

namespace halfbyte::quantize {
namespace {

/// All rows share the factors, so a sample of them is enough to compare the trials.
constexpr std::int64_t kSampleRows = 256;

constexpr int kExponentSteps = 8;
constexpr float kExponentStep = 0.1F;

/// For each source, the logarithm of the root of its inputs' `squares`, less the mean of all those.
std::vector<float> log_sizes(std::span<const float> squares, std::span<const std::int32_t> sources) {
  std::vector<float> sizes(*std::ranges::max_element(sources) + 1);
  for (std::size_t i = 0; i < sources.size(); ++i) sizes[sources[i]] += squares[i];
  const float least = std::max(*std::ranges::max_element(sizes) * 1e-12F, std::numeric_limits<float>::min());
  for (float& size : sizes) size = std::log(std::max(size, least)) / 2;
  const float mean = std::accumulate(sizes.begin(), sizes.end(), 0.0F) / static_cast<float>(sizes.size());
  for (float& size : sizes) size -= mean;
  return sizes;
}

std::vector<float> column_squares(const FloatMatrix& weight) {
  std::vector<float> squares(weight.columns());
  for (std::int64_t n = 0; n < weight.rows(); ++n)
    std::ranges::transform(squares, weight[n], squares.begin(),
                           [](float sum, float w) { return sum + w * w; });
  return squares;
}

/// What rounding takes from each weight, once the factor is divided out again.
void rounding_errors(std::span<const float> scaled, const float* inverse_factors, const Grid& grid,
                     float* errors) {
  const float inverse = 1 / grid.scale;
  const std::size_t count = scaled.size();
#pragma omp simd
  for (std::size_t i = 0; i < count; ++i) {
    errors[i] = (scaled[i] - grid.nearest_level(scaled[i] * inverse) * grid.scale) * inverse_factors[i];
  }
}

/// e * moments * e^T for each row e.
std::vector<float> output_errors(const FloatMatrix& errors, const DenseGemm& moments, const Poll& poll) {
  const FloatMatrix products(errors.rows(), errors.columns());
  moments.run(errors.view(), products.view(), {}, poll);
  std::vector<float> losses(errors.rows());
  for_each_row(errors.rows(), errors.columns(), [&](std::int64_t n) {
    losses[n] = dot(errors[n].data(), products[n].data(), errors.columns());
  });
  return losses;
}

std::vector<float> inverses(std::span<const float> factors) {
  std::vector<float> values(factors.size());
  std::ranges::transform(factors, values.begin(), [](float factor) { return 1 / factor; });
  return values;
}

FloatMatrix scale_columns(FloatMatrix weight, std::span<const float> factors) {
  for_each_row(weight.rows(), weight.columns(), [&](std::int64_t n) {
    std::ranges::transform(weight[n], factors, weight[n].begin(), std::multiplies());
  });
  return weight;
}

/// The errors of a trial. To save time, its grids are chosen as if the inputs were uncorrelated.
FloatMatrix trial_errors(const FloatMatrix& sample, std::span<const float> factors,
                         std::span<const float> input_squares, const GridRule& rule) {
  const QuantizedMatrix shape = blank_matrix(0, sample.columns(), rule);
  const FloatMatrix scaled = scale_columns(sample, factors);
  const std::vector<float> inverse = inverses(factors);
  std::vector<float> importance(factors.size());
  for (std::size_t i = 0; i < factors.size(); ++i) importance[i] = input_squares[i] * inverse[i] * inverse[i];
  FloatMatrix errors(sample.rows(), sample.columns());
  for_each_row(sample.rows(), 32 * sample.columns(), [&](std::int64_t n) {
    for (std::int64_t j = 0; j < shape.groups(); ++j) {
      const std::int64_t first = j * shape.group_size;
      const std::span<const float> group = group_of(scaled[n], j, shape);
      rounding_errors(group, &inverse[first], choose_grid(group, &importance[first], rule),
                      &errors[n][first]);
    }
  });
  return errors;
}

}  // namespace

std::vector<float> search_factors(const FloatMatrix& weight, const FloatMatrix& moments,
                                  std::span<const std::int32_t> sources, const GridRule& rule, Device device,
                                  const Poll& poll) {
  const FloatMatrix sample = sample_rows(weight, kSampleRows);
  const std::vector<float> input_squares = moments.diagonal();
  const std::vector<float> input_sizes = log_sizes(input_squares, sources);
  const std::vector<float> column_sizes = log_sizes(column_squares(weight), sources);
  const DenseGemm product(moments.view(), device);

  std::vector<float> best(input_sizes.size(), 1);
  double least_loss = std::numeric_limits<double>::infinity();
  const auto try_exponents = [&](float of_inputs, float of_columns) {
    std::vector<float> factors(best.size());
    std::ranges::transform(input_sizes, column_sizes, factors.begin(), [&](float input, float column) {
      return std::clamp(std::exp(of_inputs * input - of_columns * column), 1 / kLargestFactor,
                        kLargestFactor);
    });
    std::vector<float> by_input(sources.size());
    std::ranges::transform(sources, by_input.begin(), [&](std::int32_t source) { return factors[source]; });
    const std::vector<float> losses =
        output_errors(trial_errors(sample, by_input, input_squares, rule), product, poll);
    const double loss = std::accumulate(losses.begin(), losses.end(), 0.0);
    if (loss < least_loss) {
      least_loss = loss;
      best = std::move(factors);
    }
  };
  try_exponents(0, 0);
  for (int step = 1; step <= kExponentSteps; ++step) {
    const float exponent = kExponentStep * static_cast<float>(step);
    try_exponents(exponent, 0);
    try_exponents(exponent, exponent);
  }
  return best;
}

QuantizedMatrix round_with_factors(const FloatMatrix& weight, const FloatMatrix& moments,
                                   std::span<const float> factors, const GridRule& rule, const Poll& poll) {
  QuantizedMatrix matrix = blank_matrix(weight.rows(), weight.columns(), rule);
  const FloatMatrix scaled = scale_columns(weight, factors);
  const std::vector<float> inverse = inverses(factors);
  const std::int64_t candidates = candidate_count(rule);
  constexpr std::int64_t kPieceWeights = 1 << 15;
  const std::int64_t piece_rows = std::max<std::int64_t>(16, kPieceWeights / matrix.group_size);

  for (std::int64_t j = 0; j < matrix.groups(); ++j) {
    const std::int64_t column = j * matrix.group_size;
    const std::int64_t width = std::ssize(group_of(factors, j, matrix));
    const FloatMatrix group_moments(moments.view().slice(0, column, width).slice(1, column, width));
    const DenseGemm product(group_moments.view(), Device::cpu());
    for (std::int64_t first = 0; first < weight.rows(); first += piece_rows) {
      const std::int64_t rows = std::min(piece_rows, weight.rows() - first);
      std::vector<Grid> grids(rows * candidates);
      FloatMatrix errors(rows * candidates, width);
      for_each_row(rows, 2 * candidates * width, [&](std::int64_t n) {
        const std::span<const float> group = group_of(scaled[first + n], j, matrix);
        candidate_grids(group, rule, &grids[n * candidates]);
        for (std::int64_t i = n * candidates; i < (n + 1) * candidates; ++i) {
          rounding_errors(group, &inverse[column], grids[i], errors[i].data());
        }
      });
      const std::vector<float> losses = output_errors(errors, product, poll);
      for_each_row(rows, 4 * width, [&](std::int64_t n) {
        const auto own = losses.begin() + n * candidates;
        const Grid& grid = grids[std::min_element(own, own + candidates) - losses.begin()];
        round_group(matrix, first + n, j, grid, group_of(scaled[first + n], j, matrix));
      });
    }
  }
  return matrix;
}

}  // namespace halfbyte::quantize
