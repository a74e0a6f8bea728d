#include "ops/reference.h"
#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include "core/floats.h"

namespace halfbyte::reference {

std::vector<double> read(const TensorView& tensor, std::int64_t first, std::int64_t count) {
  std::vector<double> values(count);
  for (std::int64_t i = 0; i < count; ++i) values[i] = load_float(tensor.data, tensor.dtype, first + i);
  return values;
}

void rms_norm(std::span<double> values, const TensorView& weight, float epsilon) {
  if (!weight) return;
  const double squares = std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
  const double rms = std::sqrt(squares / static_cast<double>(values.size()) + epsilon);
  for (std::int64_t i = 0; i < std::ssize(values); ++i) {
    values[i] *= load_float(weight.data, weight.dtype, i) / rms;
  }
}

double gated(const Gating& gating, double gate, double up) {
  const double limit = gating.limit;
  const double g = std::min(gate, limit);
  return g * sigmoid(g * (gating.slope + gating.cubic * g * g)) *
         (std::clamp(up, -limit, limit) + gating.shift);
}

double silu(double value) { return value / (1 + std::exp(-value)); }

double gelu(double value) {
  // (1 + tanh(t)) / 2 as a sigmoid, which keeps its digits where it is tiny.
  const double t = std::sqrt(2 / std::numbers::pi) * (value + 0.044715 * value * value * value);
  return value / (1 + std::exp(-2 * t));
}

Values row_of(const TensorView& matrix, std::int64_t row) {
  return read(matrix, row * matrix.strides[0], matrix.shape[1]);
}

Values all_of(const TensorView& vector) { return read(vector, 0, vector.elements()); }

void append(Values& to, const Values& values) { to.insert(to.end(), values.begin(), values.end()); }

Values slots_of(const TensorView& state) {
  Values values;
  for (std::int64_t slot = 0; slot < state.shape[0]; ++slot) {
    append(values, read(state, slot * state.strides[0], state.elements() / state.shape[0]));
  }
  return values;
}

double dot(const Values& a, std::span<const double> b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

double sigmoid(double value) { return 1 / (1 + std::exp(-value)); }

Values normalize(Values values, const Values& weight, const Values& bias, double epsilon) {
  const auto count = static_cast<double>(values.size());
  const double mean = std::accumulate(values.begin(), values.end(), 0.0) / count;
  for (double& value : values) value -= mean;
  const double deviation = std::sqrt(dot(values, values) / count + epsilon);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = values[i] / deviation * weight[i] + bias[i];
  return values;
}

}  // namespace halfbyte::reference
