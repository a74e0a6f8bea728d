#include "quantize/rounding.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include <vector>

#include "core/check.h"
#include "core/floats.h"
#include "core/minifloats.h"
#include "core/tensor_checks.h"

namespace halfbyte::quantize {
namespace {

constexpr std::array<std::int64_t, 3> kGroupSizes{128, 64, 32};

constexpr std::int64_t kMxfp4Group = 32;

/// Calls `round(row, values)` for each row, and refuses values that are not finite.
template <class Round>
void visit_rows(const TensorView& weight, const Round& round) {
  const std::int64_t rows = weight.shape[0];
  std::int64_t first_bad_row = rows;
#pragma omp parallel for schedule(dynamic, 16) reduction(min : first_bad_row)
  for (std::int64_t row = 0; row < rows; ++row) {
    const std::vector<float> values = to_floats(weight.slice(0, row, 1));
    if (std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
      round(row, values);
    } else {
      first_bad_row = std::min(first_bad_row, row);
    }
  }
  if (first_bad_row < rows)
    fail("weight: expected finite values, found an infinity or a NaN in row ", first_bad_row);
}

/// Calls `round(matrix, row, values)` for each row of a matrix that has room for the rule's codes.
template <class Round>
QuantizedMatrix round_rows(const TensorView& weight, const GridRule& rule, const Round& round) {
  ops::check_host_floats("weight", weight, {kAnySize, kAnySize});
  QuantizedMatrix matrix = blank_matrix(weight.shape[0], weight.shape[1], rule);
  visit_rows(weight, [&](std::int64_t row, std::span<const float> values) { round(matrix, row, values); });
  return matrix;
}

/// The E8M0 scale of a group.
std::uint8_t mxfp4_scale(std::span<const float> values) {
  float largest = 0;
  for (const float value : values) largest = std::max(largest, std::abs(value));
  if (largest == 0) return 127;
  int exponent = 0;
  const float fraction = std::frexp(largest, &exponent);  // The largest code is 0.75 * 2^3.
  const auto whole = static_cast<std::uint8_t>(std::max(127 + exponent - (fraction > 0.75F ? 2 : 3), 2));
  float gain = 0;
  for (const float value : values) {
    const float level = value / from_e8m0(whole);
    const float coarse = from_e2m1(to_e2m1(level)) - level;
    const float fine = from_e2m1(to_e2m1(2 * level)) / 2 - level;
    gain += coarse * coarse - fine * fine;
  }
  return gain > 0 ? whole - 1 : whole;
}

}  // namespace

WeightFormat rounded_format(std::int64_t out_features, std::int64_t in_features, int bits) {
  if (bits != 4 && bits != 8) fail("bits: expected 4 or 8, found ", bits);
  WeightFormat format{out_features, in_features, integer_element(bits), kGroupSizes.back(),
                      bits == 4 ? ZeroKind::integer : ZeroKind::symmetric};
  for (const std::int64_t size : kGroupSizes) {
    if (in_features % size == 0) format.group_size = std::max(format.group_size, size);
  }
  return format;
}

QuantizedMatrix round_to_nearest(const TensorView& weight, int bits) {
  check_shape("weight", weight, {kAnySize, kAnySize});
  const WeightFormat format = rounded_format(weight.shape[0], weight.shape[1], bits);
  return round_to_nearest(weight, GridRule{bits, format.group_size, format.zero_kind == ZeroKind::symmetric});
}

QuantizedMatrix round_to_nearest(const TensorView& weight, const GridRule& rule) {
  return round_rows(weight, rule,
                    [&](QuantizedMatrix& matrix, std::int64_t row, std::span<const float> values) {
                      for (std::int64_t group = 0; group < matrix.groups(); ++group) {
                        const std::span<const float> weights = group_of(values, group, matrix);
                        round_group(matrix, row, group, choose_grid(weights, nullptr, rule), weights);
                      }
                    });
}

QuantizedMatrix round_to_fp8(const TensorView& weight, bool bfloat16_scales) {
  const GridRule rule{.bits = 8, .group_size = -1, .symmetric = true, .bfloat16_scales = bfloat16_scales};
  QuantizedMatrix rounded =
      round_rows(weight, rule, [&](QuantizedMatrix& matrix, std::int64_t row, std::span<const float> values) {
        float largest = 0;
        for (const float value : values) largest = std::max(largest, std::abs(value));
        const float scale = matrix.scales[row] = storable_scale(largest / kLargestE4m3, rule);
        std::ranges::transform(values, &matrix.codes[row * matrix.in_features],
                               [scale](float value) { return to_e4m3(value / scale); });
      });
  rounded.float_codes = rounded.fp8_inputs = true;
  return rounded;
}

void round_to_mxfp4(const TensorView& weight, const TensorView& blocks, const TensorView& scales) {
  ops::check_host_floats("weight", weight, {kAnySize, kAnySize});
  if (weight.shape[1] % kMxfp4Group != 0)
    fail("weight: expected whole groups of ", kMxfp4Group, " inputs, found ", weight.shape[1]);
  const std::int64_t groups = weight.shape[1] / kMxfp4Group;
  ops::check_tensor("blocks", blocks, {weight.shape[0], groups, kMxfp4Group / 2}, DType::uint8,
                    Device::cpu());
  ops::check_tensor("scales", scales, {weight.shape[0], groups}, DType::uint8, Device::cpu());
  visit_rows(weight, [&](std::int64_t row, std::span<const float> values) {
    for (std::int64_t group = 0; group < groups; ++group) {
      const std::span<const float> own = values.subspan(group * kMxfp4Group, kMxfp4Group);
      const std::int64_t place = row * groups + group;
      const float scale = from_e8m0(static_cast<std::uint8_t*>(scales.data)[place] = mxfp4_scale(own));
      std::uint8_t* bytes = static_cast<std::uint8_t*>(blocks.data) + place * kMxfp4Group / 2;
      for (std::int64_t j = 0; j < kMxfp4Group / 2; ++j)
        bytes[j] =
            static_cast<std::uint8_t>(to_e2m1(own[2 * j] / scale) | to_e2m1(own[2 * j + 1] / scale) << 4);
    }
  });
}

}  // namespace halfbyte::quantize
