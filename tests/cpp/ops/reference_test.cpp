// The reference against cases that can be worked out on paper, and the harness against wrong results.
#include "ops/reference.h"

#include <gtest/gtest-spi.h>

#include <cmath>
#include <numbers>
#include <tuple>

#include "ops/attention/attention.h"
#include "ops/attention/reference.h"
#include "ops/gemm/call.h"
#include "ops/gemm/reference.h"
#include "support/device_tensor.h"
#include "support/expectations.h"
#include "support/formats.h"

namespace halfbyte::test {
namespace {

using Floats = std::vector<float>;
using Doubles = std::vector<double>;

TEST(Reference, DequantizesEachZeroKindInItsInputOrder) {
  QuantizedMatrix matrix{1, 3, 4, 2, {9, 0, 15, 2}, {0.5F, -2}};
  matrix.input_order = {2, -1, 0, 1};
  EXPECT_EQ(reference::dequantize(matrix), (Floats{-14, 12, 0.5F}));
  matrix.zeros = {1, 3};
  EXPECT_EQ(reference::dequantize(matrix), (Floats{-24, 2, 4}));
  matrix.zeros.clear();
  matrix.offsets = {1, 0.25F};
  EXPECT_EQ(reference::dequantize(matrix), (Floats{-29.75F, -3.75F, 5.5F}));
}

TEST(Reference, LinearNormAndEpilogues) {
  const Floats x{1, 7};
  const Floats norm{5, 10};
  const Floats other{0, 1000};
  GemmCall call{.x = {x.data(), DType::float32, {1, 2}}};
  const auto result = [&](Combine combine) {
    call.epilogue = combined(combine, {other.data(), DType::float32, {1, 2}});
    return reference::linear(call, Floats{30, 10, 2, -1}, Floats{0, 2});
  };
  EXPECT_EQ(result(Combine::none), (Doubles{100, -3}));
  EXPECT_EQ(result(Combine::residual), (Doubles{100, 997}));
  EXPECT_EQ(result(Combine::gate), (Doubles{0, -3000}));
  EXPECT_EQ(result(Combine::swiglu), (Doubles{-300}));
  call.norm_weight = {norm.data(), DType::float32, {2}};
  EXPECT_EQ(result(Combine::none), (Doubles{170, -10}));
}

TEST(Reference, AttentionTurnsAndWeighs) {
  // The second token is turned by a quarter: its query meets its own key fully, and the first key not at all.
  const float query = std::numbers::sqrt2_v<float> * std::log(3.0F);
  const DeviceTensor qkv({}, DType::float32, {2, 6}, Floats{1, 1, 1, 0, 4, 0, query, 0, 1, 0, 0, 8});
  const DeviceTensor frequencies({}, DType::float32, {1}, Floats{std::numbers::pi_v<float> / 2});
  const DeviceTensor keys({}, DType::float32, {1, 1, kPageTokens, 2});
  const DeviceTensor values({}, DType::float32, {1, 1, kPageTokens, 2});
  const std::array<std::int32_t, 2> span{0, 2};
  const Doubles out =
      reference::attention({.query_heads = 1,
                            .kv_heads = 1,
                            .head_size = 2,
                            .queries = qkv.host().slice(1, 0, 2),
                            .keys = qkv.host().slice(1, 2, 2),
                            .values = qkv.host().slice(1, 4, 2),
                            .rope_frequencies = frequencies.host(),
                            .key_pages = {{keys.host().data, DType::uint8, {1, 1, kPageTokens * 8}}, 32},
                            .value_pages = {{values.host().data, DType::uint8, {1, 1, kPageTokens * 8}}, 32},
                            .page_table = {&span[0], DType::int32, {1, 1}},
                            .token_starts = {&span[0], DType::int32, {2}},
                            .lengths = {&span[1], DType::int32, {1}}});
  EXPECT_TRUE(matches(Floats{4, 0, 1, 6}, {out, Doubles(4, 1e-6)}));
  EXPECT_NEAR(keys.initial()[3], 1, 1e-6);
}

TEST(Reference, QuantizesAPage) {
  const DeviceTensor key({}, DType::float32, {1, 8}, Floats{1, 100, 1, 1, 1, -5, 1, 1});
  const DeviceTensor value({}, DType::float32, {1, 8}, Floats{-4, 3.9F, 1, 0.2F, 0, 0, 0, 0});
  constexpr PageLayout kKeys{8, 4, true};
  const DeviceTensor keys({}, DType::uint8, {1, 1, kKeys.bytes()});
  const DeviceTensor values({}, DType::uint8, {1, 1, PageLayout{8, 4}.bytes()});
  const std::array<std::int32_t, 2> span{0, 1};
  const AttentionCall call{.query_heads = 1,
                           .kv_heads = 1,
                           .head_size = 8,
                           .keys = key.host(),
                           .values = value.host(),
                           .key_pages = {keys.host(), 4},
                           .value_pages = {values.host(), 4},
                           .page_table = {&span[0], DType::int32, {1, 1}},
                           .token_starts = {&span[0], DType::int32, {2}},
                           .lengths = {&span[1], DType::int32, {1}}};
  reference::attention(call);

  // Without pair 1, the Hadamard matrix makes (6, 2, -2, 2, 0, 0, 0, 0) / sqrt(8) of the key.
  const auto* offsets = static_cast<const KeyOffset*>(keys.host().slice(2, kKeys.offsets_byte(), 1).data);
  EXPECT_EQ(std::tuple(offsets[0].pair, offsets[0].low, offsets[0].high, offsets[1].low),
            std::tuple(1, 100, -5, 0));
  EXPECT_EQ(*static_cast<const std::uint32_t*>(keys.host().data), 0x8888'5B50U);
  EXPECT_EQ(*static_cast<const std::uint32_t*>(values.host().data), 0x8888'8AF0U);
  const reference::StoredHead stored = reference::stored_head(call, DType::float32, 0, 0);
  constexpr float kOne = 8.25F / 8;
  EXPECT_TRUE(matches(Floats{kOne, 100 - 0.75F / 8, kOne, kOne, kOne, -5 - 0.75F / 8, kOne, kOne},
                      {stored.keys, Doubles(8, 1e-6)}));
  EXPECT_EQ(stored.values, (Doubles{-4, 3.5, 1, 0, 0, 0, 0, 0}));
}

TEST(Harness, SeesWrongAndUnwrittenElements) {
  const Expected expected{Doubles(128, 1), Doubles(128, 0.1), 0.01};
  EXPECT_TRUE(matches(Floats(128, 1.001F), expected));
  EXPECT_FALSE(matches(Floats(128, 1.05F), expected));
  for (const float wrong : {1.11F, NAN, INFINITY}) {
    Floats found(128, 1);
    found[77] = wrong;
    EXPECT_FALSE(matches(found, expected)) << wrong;
  }
  EXPECT_TRUE(std::isnan(DeviceTensor({}, DType::bfloat16, {1}).download()[0]));
}

TEST(Harness, SeesWritesBesideATensor) {
  for (const int index : {-1, 3, 7}) {
    const DeviceTensor tensor({}, DType::float32, {2, 3}, Spacing{1, 0});
    static_cast<float*>(tensor.view().data)[index] = 0;
    EXPECT_NONFATAL_FAILURE(tensor.check_guards(), "a write outside a tensor");
  }
}

}  // namespace
}  // namespace halfbyte::test
