#include "quantize/rounding.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <span>

#include "core/check.h"
#include "core/floats.h"

namespace halfbyte::quantize {
namespace {

constexpr std::array<std::int64_t, 3> kGroupSizes{128, 64, 32};

/// The parts of a group's full range that are tried at 4 bits. Clipping its few largest weights makes the
/// steps finer for all the others.
constexpr std::array kRangeShares{1.0F, 0.97F, 0.94F, 0.91F, 0.88F, 0.85F, 0.82F, 0.78F};

/// The values (code - zero) * scale, for codes from 0 to `top`.
struct Grid {
  float scale = 1;
  float zero = 0;
  float top = 0;
};

/// The nearest code, less the zero, to a weight given in steps of the grid.
float nearest_level(float steps, const Grid& grid) {
  // Floats of this size are whole numbers, so the addition rounds. Unlike nearbyint it vectorizes anywhere.
  constexpr float kRounder = 0x1.8p23F;
  const float level = (steps + kRounder) - kRounder;
  const float lowest = -grid.zero;
  const float highest = grid.top - grid.zero;
  const float raised = level > lowest ? level : lowest;
  return raised < highest ? raised : highest;
}

/// The smallest positive float16 that is at least `scale`, if there is one.
float storable(float scale) {
  constexpr float kLargestHalf = 65504;
  if (scale > kLargestHalf) return scale;
  const std::uint16_t bits = to_float16(scale);
  return from_float16(bits == 0 || from_float16(bits) < scale ? bits + 1 : bits);
}

double squared_error(std::span<const float> weights, const Grid& grid) {
  const float inverse = 1 / grid.scale;
  const std::size_t count = weights.size();
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (std::size_t i = 0; i < count; ++i) {
    const float steps = weights[i] * inverse;
    const float error = steps - nearest_level(steps, grid);
    sum += error * error;
  }
  return double{grid.scale} * grid.scale * sum;
}

Grid choose_grid(std::span<const float> weights, int bits) {
  // An integer zero puts 0 on the grid, so the range must hold it.
  float low = 0;
  float high = 0;
  for (const float weight : weights) {
    low = std::min(low, weight);
    high = std::max(high, weight);
  }
  if (bits == 8) return {storable(std::max(high, -low) / 127), 128, 255};

  constexpr float kTop = 15;
  Grid best;
  double least_error = std::numeric_limits<double>::infinity();
  for (const float share : kRangeShares) {
    const float scale = storable((high / kTop - low / kTop) * share);
    const float centred_zero = std::floor(kTop / 2 - (low / 2 + high / 2) / scale);
    for (const float zero : {centred_zero, centred_zero + 1}) {
      const Grid grid{scale, std::clamp(zero, 0.0F, kTop), kTop};
      const double error = squared_error(weights, grid);
      if (error < least_error) {
        least_error = error;
        best = grid;
      }
    }
  }
  return best;
}

/// Returns false if a weight is not finite.
bool round_group(const TensorView& weight, std::int64_t row, std::int64_t group, QuantizedMatrix& matrix) {
  const std::int64_t first = row * matrix.in_features + group * matrix.group_size;
  const std::int64_t count = std::min(matrix.group_size, matrix.in_features - group * matrix.group_size);
  std::array<float, kGroupSizes.front()> buffer{};
  for (std::int64_t i = 0; i < count; ++i) buffer[i] = load_float(weight.data, weight.dtype, first + i);
  const std::span<const float> weights(buffer.data(), count);
  if (!std::ranges::all_of(weights, [](float value) { return std::isfinite(value); })) return false;

  const Grid grid = choose_grid(weights, matrix.bits);
  matrix.scales[row * matrix.groups() + group] = grid.scale;
  if (!matrix.zeros.empty())
    matrix.zeros[row * matrix.groups() + group] = static_cast<std::uint8_t>(grid.zero);
  std::ranges::transform(weights, &matrix.codes[first], [grid](float value) {
    return static_cast<std::uint8_t>(nearest_level(value / grid.scale, grid) + grid.zero);
  });
  return true;
}

}  // namespace

WeightFormat rounded_format(std::int64_t out_features, std::int64_t in_features, int bits) {
  if (bits != 4 && bits != 8) fail("bits: expected 4 or 8, found ", bits);
  WeightFormat format{out_features, in_features, bits, kGroupSizes.back(),
                      bits == 4 ? ZeroKind::integer : ZeroKind::symmetric};
  for (const std::int64_t size : kGroupSizes) {
    if (in_features % size == 0) format.group_size = std::max(format.group_size, size);
  }
  return format;
}

QuantizedMatrix round_to_nearest(const TensorView& weight, int bits) {
  check_shape("weight", weight, {kAnySize, kAnySize});
  check_dtype("weight", weight, {DType::float32, DType::float16, DType::bfloat16});
  check_device("weight", weight, Device::cpu());
  check_contiguous("weight", weight);
  const WeightFormat format = rounded_format(weight.shape[0], weight.shape[1], bits);
  QuantizedMatrix matrix{format.out_features, format.in_features, bits, format.group_size};
  const std::int64_t groups = matrix.groups();
  matrix.codes.resize(weight.elements());
  matrix.scales.resize(matrix.out_features * groups);
  if (format.zero_kind == ZeroKind::integer) matrix.zeros.resize(matrix.scales.size());

  std::int64_t first_bad_row = matrix.out_features;
#pragma omp parallel for schedule(dynamic, 16) reduction(min : first_bad_row)
  for (std::int64_t row = 0; row < matrix.out_features; ++row) {
    for (std::int64_t group = 0; group < groups; ++group) {
      if (!round_group(weight, row, group, matrix)) first_bad_row = std::min(first_bad_row, row);
    }
  }
  if (first_bad_row < matrix.out_features) {
    fail("weight: expected finite values, found an infinity or a NaN in row ", first_bad_row);
  }
  return matrix;
}

}  // namespace halfbyte::quantize
