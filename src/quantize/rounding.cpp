#include "quantize/rounding.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include <vector>

#include "core/check.h"
#include "core/floats.h"
#include "core/minifloats.h"

namespace halfbyte::quantize {
namespace {

constexpr std::array<std::int64_t, 3> kGroupSizes{128, 64, 32};

/// Calls `round(matrix, row, values)` for each row of a matrix that has room for the rule's codes.
template <class Round>
QuantizedMatrix round_rows(const TensorView& weight, const GridRule& rule, const Round& round) {
  check_shape("weight", weight, {kAnySize, kAnySize});
  check_dtype("weight", weight, {DType::float32, DType::float16, DType::bfloat16});
  check_device("weight", weight, Device::cpu());
  check_contiguous("weight", weight);
  QuantizedMatrix matrix = blank_matrix(weight.shape[0], weight.shape[1], rule);

  std::int64_t first_bad_row = matrix.out_features;
#pragma omp parallel for schedule(dynamic, 16) reduction(min : first_bad_row)
  for (std::int64_t row = 0; row < matrix.out_features; ++row) {
    const std::vector<float> values = to_floats(weight.slice(0, row, 1));
    if (std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
      round(matrix, row, values);
    } else {
      first_bad_row = std::min(first_bad_row, row);
    }
  }
  if (first_bad_row < matrix.out_features) {
    fail("weight: expected finite values, found an infinity or a NaN in row ", first_bad_row);
  }
  return matrix;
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

}  // namespace halfbyte::quantize
