#include "quantize/grid.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "core/check.h"
#include "core/floats.h"

namespace halfbyte::quantize {
namespace {

/// The parts of a group's full range that are tried at 4 bits. Clipping its few largest weights makes the
/// steps finer for all the others.
constexpr std::array kRangeShares{1.0F, 0.97F, 0.94F, 0.91F, 0.88F, 0.85F, 0.82F, 0.78F};

std::span<const float> range_shares(const GridRule& rule) {
  return std::span(kRangeShares).first(rule.bits == 4 ? kRangeShares.size() : 1);
}

enum class Direction { up, nearest };

/// A positive value that the rule allows. A bfloat16 gains no digits on its way to float16.
float storable(float scale, const GridRule& rule, Direction direction = Direction::up) {
  const auto round_to = [&](DType dtype) {
    const std::uint16_t bits = to_16_bits(scale, dtype);
    const bool raise = bits == 0 || (direction == Direction::up && from_16_bits(bits, dtype) < scale);
    scale = from_16_bits(raise ? bits + 1 : bits, dtype);
  };
  constexpr float kLargestHalf = 65504;
  if (rule.bfloat16_scales) round_to(DType::bfloat16);
  if (scale <= kLargestHalf) round_to(DType::float16);
  return scale;
}

template <class Importance>
double squared_error(std::span<const float> weights, Importance importance, const Grid& grid) {
  const float inverse = 1 / grid.scale;
  const std::size_t count = weights.size();
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (std::size_t i = 0; i < count; ++i) {
    const float steps = weights[i] * inverse;
    const float error = steps - grid.nearest_level(steps);
    sum += error * error * importance(i);
  }
  return double{grid.scale} * grid.scale * sum;
}

}  // namespace

float storable_scale(float scale, const GridRule& rule) { return storable(scale, rule); }

int candidate_count(const GridRule& rule) {
  return static_cast<int>(range_shares(rule).size()) * (rule.symmetric ? 1 : 2);
}

void candidate_grids(std::span<const float> weights, const GridRule& rule, Grid* grids) {
  // An integer zero puts 0 on the grid, so the range must hold it.
  float low = 0;
  float high = 0;
  for (const float weight : weights) {
    low = std::min(low, weight);
    high = std::max(high, weight);
  }
  const auto top = static_cast<float>((1 << rule.bits) - 1);
  const float middle = (top + 1) / 2;
  if (rule.symmetric) {
    // There is one more step below 0 than above it, which at 8 bits is not worth having.
    const float full = std::max(high / (middle - 1), -low / (rule.bits == 4 ? middle : middle - 1));
    for (const float share : range_shares(rule)) *grids++ = {storable(full * share, rule), middle, top};
    return;
  }
  if (rule.nonzero_zeros) low = std::min(low, -high / (top - 1));
  for (const float share : range_shares(rule)) {
    const float scale = storable((high / top - low / top) * share, rule);
    const float centred_zero = std::floor(top / 2 - (low / 2 + high / 2) / scale);
    for (const float zero : {centred_zero, centred_zero + 1}) {
      *grids++ = {scale, std::clamp(zero, rule.nonzero_zeros ? 1.0F : 0.0F, top), top};
    }
  }
}

Grid choose_grid(std::span<const float> weights, const float* importance, const GridRule& rule) {
  std::array<Grid, 2 * kRangeShares.size()> grids;
  candidate_grids(weights, rule, grids.data());
  Grid best = grids.front();
  const int count = candidate_count(rule);
  if (count == 1) return best;
  const auto even = [](std::size_t /*i*/) { return 1.0F; };
  const auto given = [importance](std::size_t i) { return importance[i]; };
  double least_error = std::numeric_limits<double>::infinity();
  for (const Grid& grid : std::span(grids).first(count)) {
    const double error =
        importance == nullptr ? squared_error(weights, even, grid) : squared_error(weights, given, grid);
    if (error < least_error) {
      least_error = error;
      best = grid;
    }
  }
  return best;
}

QuantizedMatrix blank_matrix(std::int64_t out_features, std::int64_t in_features, const GridRule& rule) {
  if (rule.bits != 4 && rule.bits != 8) fail("bits: expected 4 or 8, found ", rule.bits);
  if (rule.group_size < 1 && rule.group_size != -1) {
    fail("group_size: expected -1 or at least 1, found ", rule.group_size);
  }
  QuantizedMatrix matrix{out_features, in_features, rule.bits,
                         rule.group_size == -1 ? std::max<std::int64_t>(in_features, 1) : rule.group_size};
  matrix.codes.resize(out_features * in_features);
  matrix.scales.resize(out_features * matrix.groups());
  if (!rule.symmetric) matrix.zeros.resize(matrix.scales.size());
  return matrix;
}

Grid grid_of(const QuantizedMatrix& matrix, std::int64_t row, std::int64_t group) {
  const std::int64_t index = row * matrix.groups() + group;
  const int zero = matrix.zeros.empty() ? 1 << (matrix.bits - 1) : matrix.zeros[index];
  return {matrix.scales[index], static_cast<float>(zero), static_cast<float>((1 << matrix.bits) - 1)};
}

void set_grid(QuantizedMatrix& matrix, std::int64_t row, std::int64_t group, const Grid& grid) {
  const std::int64_t index = row * matrix.groups() + group;
  matrix.scales[index] = grid.scale;
  if (!matrix.zeros.empty()) matrix.zeros[index] = static_cast<std::uint8_t>(grid.zero);
}

void round_group(QuantizedMatrix& matrix, std::int64_t row, std::int64_t group, const Grid& grid,
                 std::span<const float> weights) {
  set_grid(matrix, row, group, grid);
  std::ranges::transform(weights, &matrix.codes[row * matrix.in_features + group * matrix.group_size],
                         [grid](float weight) { return grid.code(weight); });
}

void divide_rows(QuantizedMatrix& matrix, std::span<const float> divisors, const GridRule& rule) {
  const std::int64_t groups = matrix.groups();
  for (std::int64_t i = 0; i < std::ssize(matrix.scales); ++i) {
    matrix.scales[i] = storable(matrix.scales[i] / divisors[i / groups], rule, Direction::nearest);
  }
}

}  // namespace halfbyte::quantize
