#include "quantize/rounding.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "core/floats.h"
#include "halfbyte/linear.h"
#include "support/device_tensor.h"
#include "support/expectations.h"

namespace halfbyte::test {
namespace {

QuantizedMatrix round(const std::vector<float>& weights, std::int64_t columns, int bits) {
  return quantize::round_to_nearest(
      {weights.data(), DType::float32, {std::ssize(weights) / columns, columns}}, bits);
}

std::vector<float> values_of(const QuantizedMatrix& matrix) {
  std::vector<float> values(matrix.codes.size());
  Linear(matrix, {}).dequantize({values.data(), DType::float32, {matrix.out_features, matrix.in_features}});
  return values;
}

TEST(Rounding, TakesTheLargestGroupThatDividesK) {
  for (const auto& [columns, group] : {std::pair{1536, 128}, {576, 64}, {96, 32}, {100, 32}, {7, 32}}) {
    EXPECT_EQ(round(random_floats(columns, 1), columns, 4).group_size, group) << "K = " << columns;
  }
}

TEST(Rounding, EightBitsAreWithinHalfAStep) {
  const std::vector<float> weights = random_floats(40 * 100, 1, 0.05F);
  const QuantizedMatrix matrix = round(weights, 100, 8);
  const std::vector<float> values = values_of(matrix);
  for (std::size_t i = 0; i < weights.size(); ++i)
    ASSERT_NEAR(values[i], weights[i], 0.05 / 254 * 1.002) << i;
  for (const float scale : matrix.scales) ASSERT_EQ(from_float16(to_float16(scale)), scale);
}

TEST(Rounding, FourBitsBeatTheFullRangeOnBellShapedWeights) {
  constexpr int kGroup = 128;
  std::vector<float> weights = random_floats(64 * kGroup, 1);
  for (float& weight : weights) weight = 0.02F * std::atanh(weight) + 0.01F;
  const QuantizedMatrix matrix = round(weights, kGroup, 4);
  const std::vector<float> values = values_of(matrix);

  double error = 0;
  double full_range_error = 0;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    const auto [low, high] = std::ranges::minmax(std::span(weights).subspan(i - i % kGroup, kGroup));
    error += std::pow(values[i] - weights[i], 2);
    full_range_error += std::pow(std::remainder(weights[i], (high - low) / 15), 2);
  }
  EXPECT_LT(error, 0.95 * full_range_error);
  for (const float scale : matrix.scales) ASSERT_EQ(from_float16(to_float16(scale)), scale);
}

TEST(Rounding, ConstantAndExtremeGroupsComeBack) {
  for (const int bits : {4, 8}) {
    for (const float value : {0.0F, 1e-30F, FLT_TRUE_MIN, 3e-6F, -0.25F, 7.0F, 1e8F, -1e37F}) {
      const QuantizedMatrix matrix = round(std::vector(32, value), 32, bits);
      EXPECT_TRUE(std::isfinite(matrix.scales[0]) && matrix.scales[0] > 0) << value;
      const double tolerance = std::abs(value) < 1e-4F ? 15 * 0x1p-25 : std::abs(value) * 2e-3;
      EXPECT_NEAR(values_of(matrix)[31], value, std::min<double>(tolerance, std::abs(value)))
          << bits << " bits";
    }
  }
}

TEST(Rounding, RefusesWhatItCannotRound) {
  std::vector<float> weights(64 * 32);
  EXPECT_EQ(error_of([&] { round(weights, 32, 3); }), "ArgumentError: bits: expected 4 or 8, found 3");
  weights[50 * 32] = INFINITY;
  weights[21 * 32 + 5] = NAN;
  EXPECT_EQ(error_of([&] { round(weights, 32, 4); }),
            "ArgumentError: weight: expected finite values, found an infinity or a NaN in row 21");
}

}  // namespace
}  // namespace halfbyte::test
