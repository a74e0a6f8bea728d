// A group's step is in proportion to its range. With the 8-norm in place of the range, factors f cost
//
//     the sum over rows and groups of  |w * f|_8 ^ 2  *  (the group's sum of importance / f^2)
//
// Raising one factor gains in the second term and loses in the first. Each round moves every factor towards
// the value at which the two balance, which needs no trial rounding and no product with the moments.
#include "quantize/factors.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/arithmetic.h"

namespace halfbyte::quantize {
namespace {

constexpr std::int64_t kSampleRows = 1024;
constexpr int kRounds = 6;
constexpr int kPower = 8;

/// Adds one group's derivatives by the logarithms of its factors.
void add_slopes(const FloatMatrix& sample, std::int64_t first, std::span<const float> factors,
                std::span<const float> importance, double* gains, double* losses) {
  std::vector<float> powers(factors.size());
  std::vector<double> shares(factors.size());
  double ranges = 0;
  for (std::int64_t n = 0; n < sample.rows(); ++n) {
    float largest = 0;
    for (std::size_t i = 0; i < powers.size(); ++i) {
      powers[i] = std::abs(sample[n][first + i] * factors[i]);
      largest = std::max(largest, powers[i]);
    }
    if (!std::isnormal(largest)) continue;
    for (float& power : powers) {
      power = std::max(power / largest, 1e-3F);
      for (int reached = 1; reached < kPower; reached *= 2) power *= power;
    }
    const double sum = std::accumulate(powers.begin(), powers.end(), 0.0F);
    const double range = double{largest} * largest * std::pow(sum, 2.0 / kPower);
    ranges += range;
    for (std::size_t i = 0; i < powers.size(); ++i) shares[i] += powers[i] * (range / sum);
  }
  double cost = 0;
  for (std::size_t i = 0; i < factors.size(); ++i) {
    const double own = double{importance[i]} / factors[i] / factors[i];
    gains[i] = own * ranges;
    cost += own;
  }
  for (std::size_t i = 0; i < factors.size(); ++i) losses[i] = shares[i] * cost;
}

}  // namespace

FloatMatrix sample_rows(const FloatMatrix& weight, std::int64_t count) {
  FloatMatrix sample(std::min(count, weight.rows()), weight.columns());
  for (std::int64_t i = 0; i < sample.rows(); ++i)
    std::ranges::copy(weight[i * weight.rows() / sample.rows()], sample[i].begin());
  return sample;
}

std::vector<float> balance_factors(const FloatMatrix& weight, std::span<const float> importance,
                                   std::span<const std::int32_t> sources, std::int64_t group_size) {
  const FloatMatrix sample = sample_rows(weight, kSampleRows);
  const std::int64_t inputs = weight.columns();
  if (group_size == -1) group_size = inputs;
  std::vector<float> factors(std::ranges::max(sources) + 1, 1);
  std::vector<float> by_input(inputs);
  std::vector<double> gains(inputs);
  std::vector<double> losses(inputs);
  for (int round = 0; round < kRounds; ++round) {
    std::ranges::transform(sources, by_input.begin(), [&](std::int32_t source) { return factors[source]; });
    for_each_row(ceil_div(inputs, group_size), 8 * sample.rows() * group_size, [&](std::int64_t group) {
      const std::int64_t first = group * group_size;
      const std::int64_t count = std::min(group_size, inputs - first);
      add_slopes(sample, first, std::span(by_input).subspan(first, count), importance.subspan(first, count),
                 &gains[first], &losses[first]);
    });
    std::vector<double> gain(factors.size());
    std::vector<double> loss(factors.size());
    for (std::int64_t i = 0; i < inputs; ++i) {
      gain[sources[i]] += gains[i];
      loss[sources[i]] += losses[i];
    }
    for (std::size_t i = 0; i < factors.size(); ++i) {
      if (!(gain[i] > 0 && loss[i] > 0)) continue;
      const double moved = factors[i] * std::pow(gain[i] / loss[i], 1.0 / (kPower + 2));
      factors[i] = static_cast<float>(std::clamp<double>(moved, 1 / kLargestFactor, kLargestFactor));
    }
  }
  return factors;
}

}  // namespace halfbyte::quantize
