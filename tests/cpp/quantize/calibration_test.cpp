// The parts of GPTQ and AWQ that run on a device. The methods themselves are tested from Python.
#include <gtest/gtest.h>

#include <cmath>

#include "models/sequence_attention.h"
#include "quantize/float_matrix.h"
#include "support/backends.h"
#include "support/expectations.h"

namespace halfbyte::test {
namespace {

using quantize::FloatMatrix;

/// Multiples of 1/16, which are exact in bfloat16, and whose short sums of products are exact in float32.
FloatMatrix coarse_matrix(std::int64_t rows, std::int64_t columns, std::uint64_t seed) {
  std::vector<float> values = random_floats(rows * columns, seed);
  for (float& value : values) value = std::round(16 * value) / 16;
  return FloatMatrix({values.data(), DType::float32, {rows, columns}});
}

class Calibration : public BackendTest {};

TEST_P(Calibration, SmallSecondMomentsAreExact) {
  // On the CPU: several strips, and several pieces of tokens.
  const FloatMatrix x = coarse_matrix(on_gpu() ? 75 : 1100, on_gpu() ? 40 : 150, 1);
  const FloatMatrix moments = quantize::second_moments(x.view(), GetParam().device);
  const FloatMatrix channels = quantize::transpose(x.view());
  for (std::int64_t i = 0; i < x.columns(); ++i) {
    for (std::int64_t j = 0; j < x.columns(); ++j) {
      const float sum = quantize::dot(channels[i].data(), channels[j].data(), x.rows());
      ASSERT_EQ(moments[i][j], sum / static_cast<float>(x.rows())) << i << ", " << j;
    }
  }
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

TEST_P(Calibration, SmallAttentionForgetsTheSequenceBefore) {
  constexpr std::int64_t kTokens = 70;
  const models::AttentionStep step{{.query_heads = 2, .kv_heads = 1, .head_size = 64}};
  const std::vector<float> norm(64, 1.25F);
  const FloatMatrix qkv = coarse_matrix(kTokens, 256, 1);
  const FloatMatrix expected(kTokens, 128);
  models::SequenceAttention(step, kTokens, norm, norm, 1e-6F, Device::cpu()).run(qkv.view(), expected.view());

  const models::SequenceAttention attention(step, kTokens, norm, norm, 1e-6F, GetParam().device);
  const FloatMatrix found(kTokens, 128);
  attention.run(coarse_matrix(kTokens, 256, 2).view(), found.view());
  attention.run(qkv.view(), found.view());
  EXPECT_EQ(found[0][70], qkv[0][192 + 6]);  // The first token sees only its own value.
  for (std::int64_t t = 0; t < kTokens; ++t) {
    for (std::int64_t i = 0; i < found.columns(); ++i) {
      ASSERT_NEAR(found[t][i], expected[t][i], 4 * unit_roundoff(dtype())) << t << ", " << i;
    }
  }
}

HALFBYTE_INSTANTIATE(Calibration, (std::vector<Backend>{{Device::cpu(), cpu::best_isa(), DType::float32},
                                                        {Device::cuda(), std::nullopt, DType::bfloat16}}));

}  // namespace
}  // namespace halfbyte::test
