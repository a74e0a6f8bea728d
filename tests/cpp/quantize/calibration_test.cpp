// The parts of calibration that run on a device. The methods are compared on whole models from Python.
#include <gtest/gtest.h>

#include <cmath>
#include <numeric>

#include "quantize/factors.h"
#include "quantize/gptq.h"
#include "support/backends.h"
#include "support/expectations.h"
#include "weights/stored.h"

namespace halfbyte::test {
namespace {

using quantize::DeviceArray;
using quantize::FloatMatrix;
using quantize::to_host;

/// Multiples of 1/16, which are exact in bfloat16, and whose short sums of products are exact in float32.
FloatMatrix coarse_matrix(std::int64_t rows, std::int64_t columns, std::uint64_t seed) {
  std::vector<float> values = random_floats(rows * columns, seed);
  for (float& value : values) value = std::round(16 * value) / 16;
  return FloatMatrix({values.data(), DType::float32, {rows, columns}});
}

/// Each column shares a part with the one before, so that errors can be made up for.
FloatMatrix correlated_inputs(std::int64_t tokens, std::int64_t inputs) {
  FloatMatrix x = coarse_matrix(tokens, inputs, 5);
  for (std::int64_t t = 0; t < tokens; ++t) {
    for (std::int64_t i = 1; i < inputs; ++i) x[t][i] += 0.8F * x[t][i - 1];
  }
  return x;
}

/// The sum of the squares of x * weight^T - other_x * other^T.
double output_error(const FloatMatrix& x, const FloatMatrix& weight, const FloatMatrix& other_x,
                    const FloatMatrix& other) {
  double sum = 0;
  for (std::int64_t t = 0; t < x.rows(); ++t) {
    for (std::int64_t n = 0; n < weight.rows(); ++n) {
      sum += std::pow(quantize::dot(x[t].data(), weight[n].data(), x.columns()) -
                          quantize::dot(other_x[t].data(), other[n].data(), x.columns()),
                      2);
    }
  }
  return sum;
}

class Calibration : public BackendTest {
 protected:
  static DeviceArray placed(const FloatMatrix& matrix, DType type = DType::float32) {
    return quantize::copied({.from = quantize::to_device(matrix.view(), GetParam().device).view}, type);
  }
};

TEST_P(Calibration, SmallMomentsAreExact) {
  // Several tiles, and on the CPU several pieces of tokens.
  const std::int64_t tokens = on_gpu() ? 32 : 512;
  const FloatMatrix x = coarse_matrix(tokens, 150, 1);
  const FloatMatrix dense_x = coarse_matrix(tokens, 150, 2);
  const FloatMatrix residual = coarse_matrix(tokens, 7, 3);
  const FloatMatrix dense_residual = coarse_matrix(tokens, 7, 4);
  std::vector<float> weights(tokens, 1);
  weights[3] = weights.back() = 2;
  const quantize::Moments moments({placed(x, dtype()).view, placed(dense_x, dtype()).view,
                                   placed(residual).view, placed(dense_residual).view, weights});
  const auto expect = [&](const FloatMatrix& found, const FloatMatrix& from, const FloatMatrix& minus,
                          std::int64_t first, std::int64_t end) {
    for (std::int64_t i = 0; i < x.columns(); ++i) {
      for (std::int64_t j = 0; j < from.columns(); ++j) {
        float sum = 0;
        for (std::int64_t t = first; t < end; ++t)
          sum += weights[t] * weights[t] * x[t][i] * (from[t][j] - minus[t][j]);
        ASSERT_EQ(found[i][j], sum / static_cast<float>(tokens)) << i << ", " << j;
      }
    }
  };
  expect(to_host({.from = moments.inputs.view, .mirrored = true}), x, FloatMatrix(tokens, 150), 0, tokens);
  expect(to_host({.from = moments.drifts[0].inputs.view}), x, dense_x, 0, tokens / 2);
  expect(to_host({.from = moments.drifts[1].residual.view}), residual, dense_residual, tokens / 2, tokens);
}

TEST_P(Calibration, SmallCopiesReorderAndScale) {
  const FloatMatrix from = coarse_matrix(300, 5, 1);
  const Device device = GetParam().device;
  const std::vector<std::int32_t> rows{4, 0, 4};
  std::vector<std::int32_t> columns(300);
  std::iota(columns.rbegin(), columns.rend(), 0);
  std::vector<float> factors(300);
  std::iota(factors.begin(), factors.end(), 1.0F);
  const DeviceArray found = quantize::copied({.from = layouts::transposed(placed(from, DType::float16).view),
                                              .rows = quantize::to_device(rows, device).view,
                                              .columns = quantize::to_device(columns, device).view,
                                              .column_factors = quantize::to_device(factors, device).view,
                                              .squared_relu = true});
  const FloatMatrix values = to_host({.from = found.view});
  const std::vector<float> squares = quantize::row_squares(found.view);
  for (std::int64_t i = 0; i < 3; ++i) {
    double sum = 0;
    for (std::int64_t j = 0; j < 300; ++j) {
      const float root = std::max(from[columns[j]][rows[i]] * factors[j], 0.0F);
      ASSERT_EQ(values[i][j], root * root) << i << ", " << j;
      sum += std::pow(values[i][j], 2);
    }
    EXPECT_NEAR(squares[i], sum, 1e-5 * sum);
  }
}

TEST_P(Calibration, SmallGptqMatchesAPlainOneInDoublePrecision) {
  constexpr std::int64_t kInputs = 160;  // Two panels and a half.
  const FloatMatrix weight = coarse_matrix(70, kInputs, 2);
  const quantize::Moments moments({placed(correlated_inputs(203, kInputs)).view});
  std::vector<float> factors(kInputs, 1);
  factors[5] = factors[100] = 3;
  const QuantizedMatrix matrix =
      quantize::Gptq(moments.inputs.view).quantize(weight, factors, {.group_size = 32}, /*act_order=*/false);

  // Eliminating the inputs from the smallest up leaves, in each one's row, how the larger ones' errors move
  // it.
  const FloatMatrix stored = to_host({.from = moments.inputs.view, .mirrored = true});
  const std::vector<float> sizes = stored.diagonal();
  std::vector<int> order(kInputs);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int input) { return sizes[input]; });
  std::vector<std::vector<double>> h(kInputs, std::vector<double>(kInputs));
  for (int i = 0; i < kInputs; ++i) {
    for (int j = 0; j < kInputs; ++j) h[i][j] = stored[order[i]][order[j]];
    h[i][i] += 0.01 * std::accumulate(sizes.begin(), sizes.end(), 0.0) / kInputs;
  }
  for (int k = 0; k < kInputs; ++k) {
    for (int i = k + 1; i < kInputs; ++i) {
      for (int j = i; j < kInputs; ++j) h[i][j] -= h[k][i] * h[k][j] / h[k][k];
    }
  }
  for (std::int64_t n = 0; n < weight.rows(); ++n) {
    std::vector<double> errors(kInputs);
    for (int k = kInputs - 1; k >= 0; --k) {
      const int input = order[k];
      double target = weight[n][input];
      for (int j = k + 1; j < kInputs; ++j) target -= errors[j] * h[k][j] / h[k][k];
      const quantize::Grid grid = quantize::grid_of(matrix, n, input / 32);
      const std::uint8_t code = matrix.codes[n * kInputs + input];
      const double exact = std::clamp(target * factors[input] / grid.scale + grid.zero, 0.0, 15.0);
      ASSERT_NEAR(code, exact, 0.501) << n << ", " << input;
      errors[k] = grid.value(code) / factors[input] - weight[n][input];
    }
  }
}

TEST_P(Calibration, SmallFitUndoesADriftOfTheInputs) {
  constexpr std::int64_t kInputs = 72;
  const FloatMatrix dense_x = coarse_matrix(10 * kInputs, kInputs, 1);
  FloatMatrix x = dense_x;
  for (std::int64_t t = 0; t < x.rows(); ++t) {
    for (std::int64_t i = 0; i < kInputs; ++i) x[t][i] += 0.2F * dense_x[t][(i + 7) % kInputs];
  }
  const FloatMatrix weight = coarse_matrix(9, kInputs, 2);
  const quantize::Moments moments({placed(x).view, placed(dense_x).view});
  const FloatMatrix fitted = quantize::Gptq(moments.inputs.view).fit(placed(weight).view, moments);
  // With ten tokens for each input, about a tenth of the change is held back.
  EXPECT_LT(output_error(x, fitted, dense_x, weight), 0.03 * output_error(x, weight, dense_x, weight));
}

TEST_P(Calibration, SmallFitLeavesChanceAlone) {
  constexpr std::int64_t kInputs = 64;
  const FloatMatrix x = coarse_matrix(2 * kInputs, kInputs, 1);
  const FloatMatrix weight = coarse_matrix(40, kInputs, 2);
  const FloatMatrix residual = coarse_matrix(x.rows(), weight.rows(), 3);
  const FloatMatrix nothing(x.rows(), weight.rows());
  const quantize::Moments moments(
      {placed(x).view, placed(x).view, placed(residual).view, placed(nothing).view});
  const FloatMatrix fitted = quantize::Gptq(moments.inputs.view).fit(placed(weight).view, moments);
  // Plain least squares would take up half of the unrelated residual, whose mean square is 1/3.
  EXPECT_LT(output_error(x, fitted, x, weight), 0.02 * residual.view().elements() / 3);
}

TEST_P(Calibration, SmallProductsAddToColumnsOfAMatrix) {
  const FloatMatrix x = coarse_matrix(20, 50, 1);
  const FloatMatrix weight = coarse_matrix(9, 44, 2);
  const FloatMatrix before = coarse_matrix(20, 12, 3);
  const FloatMatrix y(before.view());
  const std::vector<float> bias(9, 0.5F);
  quantize::DenseGemm(weight.view(), GetParam().device, bias)
      .add(x.view().slice(1, 3, 44), y.view().slice(1, 1, 9));
  for (std::int64_t m = 0; m < y.rows(); ++m) {
    for (std::int64_t n = 0; n < y.columns(); ++n) {
      const float added = n < 1 || n > 9 ? 0 : quantize::dot(&x[m][3], weight[n - 1].data(), 44) + 0.5F;
      ASSERT_EQ(y[m][n], before[m][n] + added) << m << ", " << n;
    }
  }
}

HALFBYTE_INSTANTIATE(Calibration, (std::vector<Backend>{{Device::cpu(), cpu::best_isa(), DType::float32},
                                                        {Device::cuda(), std::nullopt, DType::bfloat16}}));

TEST(Factors, RiseWithImportanceAndFallWithTheWeights) {
  FloatMatrix weight = coarse_matrix(200, 64, 1);
  for (std::int64_t n = 0; n < weight.rows(); ++n) weight[n][9] *= 8;
  std::vector<float> importance(64, 1);
  importance[20] = 1000;
  std::vector<std::int32_t> sources(64);
  std::iota(sources.begin(), sources.end(), 0);
  const std::vector<float> factors = quantize::balance_factors(weight, importance, sources, 32);
  EXPECT_LT(factors[9], factors[0] / 4);
  EXPECT_GT(factors[20], factors[0] * 1.5F);
  EXPECT_NEAR(factors[40], 1, 0.2);
}

}  // namespace
}  // namespace halfbyte::test
