// The public unpackers on layers small enough to write out, and the bit streams under them.
#include <gtest/gtest.h>

#include <cstdint>
#include <string>
#include <vector>

#include "core/arithmetic.h"
#include "halfbyte/layouts.h"
#include "halfbyte/nunchaku.h"
#include "ops/gemm/reference.h"
#include "ops/reference.h"
#include "support/expectations.h"
#include "weights/fields.h"
#include "weights/matrix.h"

namespace halfbyte {
namespace {

using Bytes = std::vector<std::uint8_t>;
using Order = std::vector<std::int32_t>;
using Words = std::vector<std::uint32_t>;
using test::error_of;

/// Field `index` of the stream down a column, bit by bit.
int field_of(const TensorView& words, std::int64_t column, int bits, std::int64_t index) {
  const int word_bytes = size_of(words.dtype);
  int field = 0;
  for (int i = 0; i < bits; ++i) {
    const std::int64_t bit = index * bits + i;
    const std::int64_t byte =
        (bit / 8 / word_bytes * words.shape[1] + column) * word_bytes + bit / 8 % word_bytes;
    field |= ((static_cast<const std::uint8_t*>(words.data)[byte] >> (bit % 8)) & 1) << i;
  }
  return field;
}

void check_columns(DType dtype, int bits, std::int64_t count) {
  const std::int64_t rows = ceil_div(count * bits, 8 * size_of(dtype));
  Bytes memory(rows * 70 * size_of(dtype));
  for (std::size_t i = 0; i < memory.size(); ++i) memory[i] = random_bits(1, i);
  const TensorView words(memory.data(), dtype, {rows, 70});

  // Each row is followed by a byte that must stay as it is.
  Bytes fields(67 * (count + 1), 0xAB);
  Bytes expected = fields;
  for (std::int64_t i = 0; i < 67 * count; ++i) {
    expected[i + i / count] = field_of(words, 3 + i / count, bits, i % count);
  }
  layouts::read_columns(words, {3, 67}, bits, count, {fields.data(), count + 1});
  EXPECT_EQ(fields, expected) << to_string(dtype) << ", " << bits << " bits, " << count << " fields";
}

TEST(Fields, ColumnsAtEveryWidthAndAcrossTiles) {
  for (const DType dtype : {DType::int8, DType::int16, DType::int32, DType::int64}) {
    for (const int bits : {2, 3, 4, 8}) {
      for (const std::int64_t count : {1, 11, 768, 803}) check_columns(dtype, bits, count);
    }
  }
}

TEST(Unpack, AwqShufflesTheOutputsOfAWord) {
  const Words qweight{0x75316420};
  const Words qzeros{0x000000F1};
  const std::vector<float> scales{1, 1, 1, 1, 1, 1, 1, -0.5F};
  const QuantizedMatrix matrix = unpack(AwqTensors{.qweight = {qweight.data(), DType::int32, {1, 1}},
                                                   .qzeros = {qzeros.data(), DType::int32, {1, 1}},
                                                   .scales = {scales.data(), DType::float32, {1, 8}}});
  EXPECT_EQ(reference::dequantize(matrix), (std::vector<float>{-1, 1, -13, 3, 4, 5, 6, -3.5F}));
}

TEST(Unpack, CompressedTensorsAreOffsetBinary) {
  const Words packed{0x00007F08};
  const std::vector<float> scale{2};
  const std::vector<std::int64_t> shape{1, 4};
  const QuantizedMatrix matrix =
      unpack(CompressedTensors{.weight_packed = {packed.data(), DType::int32, {1, 1}},
                               .weight_scale = {scale.data(), DType::float32, {1, 1}},
                               .weight_shape = {shape.data(), DType::int64, {2}},
                               .group_size = -1});
  EXPECT_EQ(reference::dequantize(matrix), (std::vector<float>{0, -16, 14, -2}));
}

/// Eight outputs and eight inputs in groups of 3, 3 and 2. Code k is k, and the scale of group j is j + 1.
class Gptq : public ::testing::Test {
 protected:
  Gptq() {
    for (const float scale : {1.0F, 2.0F, 3.0F}) scales.insert(scales.end(), 8, scale);
  }

  GptqTensors tensors() const {
    return {.qweight = {qweight.data(), DType::int32, {1, 8}},
            .qzeros = {qzeros.data(), DType::int32, {3, 1}},
            .scales = {scales.data(), DType::float32, {3, 8}},
            .g_idx = {g_idx.data(), DType::int32, {8}},
            .group_size = 3};
  }

  /// Also checks the weights of the last output.
  Order order_for(const Order& groups) {
    g_idx = groups;
    const QuantizedMatrix matrix = unpack(tensors());
    layouts::validate(matrix);
    const std::vector<float> weights = reference::dequantize(matrix);
    for (int k = 0; k < 8; ++k) EXPECT_EQ(weights[7 * 8 + k], (k - 8) * (groups[k] + 1));
    return matrix.input_order;
  }

  Words qweight = Words(8, 0x76543210);
  Words qzeros = Words(3, 0x77777777);
  std::vector<float> scales;
  Order g_idx{0, 0, 0, 1, 1, 1, 2, 2};
};

TEST_F(Gptq, MiddleZerosBecomeSymmetric) { EXPECT_TRUE(unpack(tensors()).zeros.empty()); }

TEST_F(Gptq, InputsAreSortedByGroup) {
  EXPECT_EQ(order_for({0, 0, 0, 1, 1, 1, 2, 2}), Order{});
  EXPECT_EQ(order_for({2, 1, 0, 2, 1, 0, 1, 0}), (Order{2, 5, 7, 1, 4, 6, 0, 3}));
  EXPECT_EQ(order_for({0, 0, 1, 1, 1, 2, 2, 2}), (Order{0, 1, -1, 2, 3, 4, 5, 6, 7}));
  EXPECT_EQ(order_for({2, 0, 0, 0, 0, 2, 2, 2}), (Order{1, 2, 3, 4, -1, -1, 0, 5, 6, 7}));
}

TEST_F(Gptq, AZeroOfZeroCarriesAndWarns) {
  qzeros[0] = 0x32875F54;
  std::vector<std::string> warnings;
  const QuantizedMatrix matrix = unpack(tensors(), &warnings);
  Bytes first_group;
  for (int n = 0; n < 8; ++n) first_group.push_back(matrix.zeros[3 * n]);
  EXPECT_EQ(first_group, (Bytes{5, 6, 0, 7, 8, 9, 3, 4}));
  ASSERT_EQ(warnings.size(), 1U);
  EXPECT_NE(warnings[0].find("zero point of 0"), std::string::npos);
}

TEST_F(Gptq, ErrorsHaveTheirTypes) {
  const auto error_after = [this](void (*change)(GptqTensors&)) {
    GptqTensors layer = tensors();
    change(layer);
    return error_of([&] { unpack(layer); });
  };
  EXPECT_EQ(error_after([](GptqTensors& layer) { layer.qzeros = {}; }),
            "CheckpointError: qzeros: this tensor is missing");
  EXPECT_EQ(error_after([](GptqTensors& layer) { layer.group_size = 4; }),
            "CheckpointError: scales: expected shape [2, 8], found [3, 8]");
  EXPECT_EQ(error_after([](GptqTensors& layer) { layer.bits = 0; }),
            "UnsupportedError: 0-bit weights are not supported, only 2, 3, 4 and 8 bits");
  EXPECT_EQ(error_after([](GptqTensors& layer) { layer.qweight.device = Device::cuda(); }),
            "ArgumentError: qweight: expected a tensor on cpu, found one on cuda:0");
  EXPECT_EQ(error_after([](GptqTensors& layer) { layer.scales.strides[0] = 9; }),
            "ArgumentError: scales: expected a contiguous tensor, found strides [9, 1] for shape [3, 8]");
}

TEST_F(Gptq, TheLengthOfAnEmptyTensorDoesNotOverflow) {
  GptqTensors layer = tensors();
  layer.qweight = {nullptr, DType::int32, {(std::int64_t{1} << 59) + 1, 0}};
  EXPECT_EQ(error_of([&] { unpack(layer); }),
            "CheckpointError: qweight: no layer has a tensor of shape [576460752303423489, 0]");
}

TEST(Nunchaku, AnInt4LayerMustSayWhetherItIsShifted) {
  const Bytes codes(128 * 64);
  const std::vector<std::uint16_t> ones(2 * 128, 0x3C00);
  NunchakuTensors layer{.qweight = {codes.data(), DType::int8, {128, 64}},
                        .wscales = {ones.data(), DType::float16, {2, 128}},
                        .out_features = 128,
                        .in_features = 128};
  EXPECT_TRUE(error_of([&] { unpack(layer); }).starts_with("ArgumentError: shifted: "));
  for (const bool shifted : {false, true}) {
    layer.shifted = shifted;
    EXPECT_EQ(unpack(layer).shifted, shifted);
  }
}

}  // namespace
}  // namespace halfbyte
