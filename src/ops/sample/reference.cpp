#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>

#include "core/arithmetic.h"
#include "ops/sample/reference.h"

namespace halfbyte::reference {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

double smallest_kept(std::vector<double> z, const SamplingRow& row) {
  std::ranges::sort(z, std::greater{});
  if (row.top_k > 0 && row.top_k < std::ssize(z)) {
    std::erase_if(z, [cut = z[row.top_k - 1]](double value) { return value < cut; });
  }
  double total = 0;
  for (const double value : z) total += std::exp(value - z[0]);
  double share = 0;
  for (const double value : z) {
    share += std::exp(value - z[0]) / total;
    if (row.top_p < 1 && share >= row.top_p) return value;
  }
  return z.back();
}

std::int32_t sample_row(std::vector<double> z, const SamplingRow& row) {
  if (row.given >= 0) return row.given;
  for (double& value : z) value = std::isnan(value) ? -kInfinity : value;
  if (!std::isfinite(std::ranges::max(z))) return SamplingRow::kNotFinite;
  if (row.temperature > 0) {
    const double largest = std::ranges::max(z);
    for (double& value : z) value = (value - largest) / row.temperature;
    const double cut = std::max(smallest_kept(z, row), std::log(double{row.min_p}));
    for (std::size_t i = 0; i < z.size(); ++i) {
      z[i] = z[i] < cut ? -kInfinity : z[i] - std::log(-std::log(double{random_unit(row.seed, i)}));
    }
  }
  return static_cast<std::int32_t>(std::ranges::max_element(z) - z.begin());
}

}  // namespace

std::vector<std::int32_t> sample(const SampleCall& call) {
  const std::int64_t vocabulary = call.logits.shape[1];
  std::vector<std::int32_t> tokens(call.logits.shape[0]);
  for (std::int64_t i = 0; i < std::ssize(tokens); ++i) {
    tokens[i] = sample_row(read(call.logits, i * vocabulary, vocabulary), call.rows[i]);
  }
  return tokens;
}

std::vector<double> log_softmax(const TensorView& logits) {
  std::vector<double> z = read(logits, 0, logits.elements());
  for (double& value : z) value = std::isnan(value) ? -kInfinity : value;
  const double largest = std::ranges::max(z);
  double total = 0;
  for (const double value : z) total += std::exp(value - largest);
  for (double& value : z) value -= largest + std::log(total);
  return z;
}

}  // namespace halfbyte::reference
