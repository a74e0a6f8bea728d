#include <gtest/gtest.h>

#include <cmath>

#include "halfbyte/svdq.h"
#include "ops/gemm/reference.h"
#include "ops/reference.h"
#include "quantize/svd.h"
#include "support/device_tensor.h"
#include "support/expectations.h"

namespace halfbyte::test {
namespace {

using quantize::FloatMatrix;

FloatMatrix random_rows(std::int64_t rows, std::int64_t columns, std::uint64_t seed) {
  return FloatMatrix({random_floats(rows * columns, seed).data(), DType::float32, {rows, columns}});
}

TEST(LeadingDirections, CaptureTheLargestSingularValues) {
  // Rows of cosines are orthogonal, so their lengths are the singular values.
  constexpr int kSize = 48;
  FloatMatrix matrix(20, kSize);
  for (int i = 0; i < 20; ++i) {
    const int order = i * 7 % 20;
    for (int k = 0; k < kSize; ++k) {
      matrix[i][k] = std::pow(0.8F, order) * std::cos(3.14159265F * (k + 0.5F) * (i + 1) / kSize) /
                     std::sqrt(kSize / 2.0F);
    }
  }
  for (const int rank : {1, 6, 25}) {
    const FloatMatrix directions = quantize::leading_directions(matrix, rank);
    double captured = 0;
    double best = 0;
    for (int r = 0; r < rank; ++r) {
      best += r < 20 ? std::pow(0.64, r) : 0;
      for (int i = 0; i < 20; ++i)
        captured += std::pow(quantize::dot(directions[r].data(), matrix[i].data(), kSize), 2);
      for (int s = 0; s < r; ++s)
        EXPECT_NEAR(quantize::dot(directions[r].data(), directions[s].data(), kSize), 0, 1e-5);
    }
    EXPECT_NEAR(captured, best, 1e-3 * best) << "rank " << rank;
  }
}

class Svdquant : public ::testing::Test {
 protected:
  /// Inputs after a GELU, of which a few channels are far larger than the rest.
  static FloatMatrix inputs(std::uint64_t seed) {
    FloatMatrix x = random_rows(96, 200, seed);
    for (std::int64_t m = 0; m < x.rows(); ++m) {
      for (std::int64_t k = 0; k < x.columns(); ++k)
        x[m][k] = std::max(x[m][k] * (k % 37 == 5 ? 30.0F : 1.0F), -0.17F);
    }
    return x;
  }

  SvdqWeights made(const SvdqOptions& options, bool with_samples = true) const {
    return quantize_svdq(weight_.view(), {bias_.data(), DType::float32, {120}},
                         with_samples ? samples_.view() : TensorView(), options);
  }

  /// Relative, on inputs that were not among the samples.
  double error(const SvdqWeights& layer) const {
    const FloatMatrix x = inputs(4);
    const FloatMatrix y(96, 120);
    SvdqLinear(layer, {.activations = Activations::int4}).run(x.view(), y.view());
    const std::vector<double> exact = reference::linear({.x = x.view()}, {weight_[0].data(), 24000}, bias_);
    double squared_error = 0;
    double squared_norm = 0;
    for (std::int64_t i = 0; i < std::ssize(exact); ++i) {
      squared_error += std::pow(y[i / 120][i % 120] - exact[i], 2);
      squared_norm += exact[i] * exact[i];
    }
    return std::sqrt(squared_error / squared_norm);
  }

  FloatMatrix weight_ = random_rows(120, 200, 1);
  std::vector<float> bias_ = random_floats(120, 2, 5);
  FloatMatrix samples_ = inputs(3);
};

TEST_F(Svdquant, SmoothingAndRankEachLowerTheError) {
  for (const CodeType type : {CodeType::int4, CodeType::e2m1}) {
    const double plain = error(made({.type = type, .rank = 0}, false));
    const double smoothed = error(made({.type = type, .rank = 0}));
    const double both = error(made({.type = type, .rank = 16}));
    EXPECT_LT(smoothed, plain);
    EXPECT_LT(both, smoothed / 2);
  }
}

TEST_F(Svdquant, TheBiasPaysForTheShift) {
  const SvdqWeights layer = made({.rank = 16, .shifted = true, .dtype = DType::float16, .smoothing = 0.5F});
  EXPECT_LT(error(layer), error(made({.rank = 16, .dtype = DType::float16, .smoothing = 0.5F})));
  const FloatMatrix dense(120, 200);
  std::vector<float> bias(120);
  SvdqLinear(layer).dequantize(dense.view(), {bias.data(), DType::float32, {120}});
  for (int n = 0; n < 120; ++n) EXPECT_NEAR(bias[n], bias_[n], 0x1p-10 * std::abs(layer.bias[n]) + 1e-5);
}

TEST_F(Svdquant, TakesZerosAndMoreRanksThanTheMatrixHas) {
  EXPECT_LT(error(made({.rank = 144})), 5e-3);
  const FloatMatrix zeros(8, 70);
  const SvdqWeights layer = quantize_svdq(zeros.view(), {}, zeros.view());
  EXPECT_EQ(layer.low_rank.up, std::vector<float>(8 * 32));
  EXPECT_EQ(layer.residual.scales, std::vector<float>(8 * 2));
}

TEST_F(Svdquant, RefusesWrongArguments) {
  EXPECT_EQ(error_of([&] { made({.smoothing = 0.5F}, false); }),
            "ArgumentError: samples: expected some for smoothing, found no tensor");
  EXPECT_EQ(error_of([&] { made({.type = CodeType::int8}); }),
            "ArgumentError: type: expected int4 or e2m1, found int8");
  samples_[3][3] = std::nanf("");
  EXPECT_EQ(error_of([&] { made({}); }),
            "ArgumentError: samples: expected finite values, found an infinity or a NaN");
  samples_ = random_rows(3, 199, 1);
  EXPECT_EQ(error_of([&] { made({}); }), "ArgumentError: samples: expected shape [any, 200], found [3, 199]");
}

}  // namespace
}  // namespace halfbyte::test
