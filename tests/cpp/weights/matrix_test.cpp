#include "weights/matrix.h"

#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <functional>
#include <limits>
#include <string>
#include <utility>
#include <vector>

#include "bench/native/random_weights.h"
#include "core/check.h"
#include "ops/gemm/reference.h"
#include "ops/reference.h"
#include "support/expectations.h"
#include "weights/join.h"
#include "weights/slice.h"

namespace halfbyte::layouts {
namespace {

using reference::dequantize;
using reference::random_matrix;
using test::error_of;

void check_kernel_format(const WeightFormat& format, int smallest, int largest) {
  SCOPED_TRACE(concat("K ", format.in_features, ", ", format.bits(), " bits, group ", format.group_size,
                      ", zero kind ", static_cast<int>(format.zero_kind), ", columns ",
                      format.ordered_columns, ", smallest ", smallest));
  const QuantizedMatrix matrix = random_matrix(format, 1);
  const QuantizedMatrix result = to_kernel_format(matrix, smallest, largest);
  validate(result);
  EXPECT_EQ(dequantize(result), dequantize(matrix));
  EXPECT_TRUE(result.bits == 4 || result.bits == 8);
  EXPECT_TRUE(std::has_single_bit(static_cast<std::uint64_t>(result.group_size)));
  EXPECT_GE(result.group_size, smallest);
  EXPECT_LE(result.group_size, largest);
  EXPECT_TRUE(is_kernel_format(result, smallest, largest));

  const WeightFormat predicted = kernel_format(format, smallest, largest);
  EXPECT_EQ(predicted.group_size, result.group_size);
  EXPECT_EQ(predicted.ordered_columns, std::ssize(result.input_order));
  EXPECT_EQ(predicted.zero_kind, format_of(result).zero_kind);
  if (is_kernel_format(matrix, smallest, largest)) {
    EXPECT_EQ(result.codes, matrix.codes);
    EXPECT_EQ(result.scales, matrix.scales);
    EXPECT_EQ(result.input_order, matrix.input_order);
  }
}

TEST(KernelFormat, ChangesNoWeight) {
  for (const std::int64_t inputs : {1, 20, 64, 100, 320}) {
    for (const std::int64_t group : {1, 7, 16, 48, 64, 100, 256, 1000}) {
      for (const int bits : {2, 3, 4, 8}) {
        for (const ZeroKind kind : {ZeroKind::symmetric, ZeroKind::integer, ZeroKind::offset}) {
          check_kernel_format({2, inputs, integer_element(bits), group, kind}, 16, 128);
          check_kernel_format({2, inputs, integer_element(bits), group, kind, inputs + 5}, 32, 64);
        }
      }
    }
  }
}

void check_slices(const WeightFormat& format) {
  const QuantizedMatrix matrix = random_matrix(format, 1);
  const auto whole = dequantize(matrix);
  const std::int64_t inputs = format.in_features;
  const QuantizedMatrix last_rows = slice_outputs(matrix, 1, 2);
  validate(last_rows);
  EXPECT_EQ(dequantize(last_rows), std::vector(whole.begin() + inputs, whole.end()));

  for (const auto& [first, count] : {std::pair{0, 320}, {0, 160}, {160, 160}, {128, 192}, {3, 1}, {5, 201}}) {
    SCOPED_TRACE(concat("group ", format.group_size, ", ", count, " inputs from ", first));
    const QuantizedMatrix part = slice_inputs(matrix, first, count);
    validate(part);
    auto expected = whole;
    expected.clear();
    for (auto row = whole.begin(); row != whole.end(); row += inputs) {
      expected.insert(expected.end(), row + first, row + first + count);
    }
    EXPECT_EQ(dequantize(part), expected);
  }
}

TEST(Slice, ChangesNoWeight) {
  for (const std::int64_t group : {7, 32, 48, 128, 320}) {
    for (const ZeroKind kind : {ZeroKind::symmetric, ZeroKind::integer, ZeroKind::offset}) {
      for (const std::int64_t ordered : {0, 320, 325})
        check_slices({3, 320, Element::int4, group, kind, ordered});
    }
  }
}

TEST(Slice, PadsOnlyUnderActOrder) {
  const QuantizedMatrix plain = random_matrix({1, 4096, Element::int4, 128}, 1);
  EXPECT_EQ(slice_inputs(plain, 2048, 2048).group_size, 128);
  EXPECT_TRUE(slice_inputs(plain, 2048, 2048).input_order.empty());
  EXPECT_EQ(slice_inputs(plain, 192, 192).group_size, 64);
  EXPECT_TRUE(slice_inputs(plain, 192, 192).input_order.empty());

  const QuantizedMatrix ordered = random_matrix({1, 4096, Element::int4, 128, ZeroKind::symmetric, 4096}, 1);
  EXPECT_LT(slice_inputs(ordered, 2048, 2048).columns(), 2048 * 14 / 10);
  EXPECT_EQ(error_of([&] { slice_inputs(plain, 4000, 97); }),
            "ArgumentError: inputs: expected a range within 0 to 4096, found 97 from 4000");
}

TEST(Validate, NamesWhatIsWrong) {
  const auto error_after = [](const std::function<void(QuantizedMatrix&)>& damage) {
    QuantizedMatrix matrix = random_matrix({2, 4, Element::int3, 2, ZeroKind::integer}, 1);
    damage(matrix);
    return error_of([&] { validate(matrix); });
  };
  const auto expect = [&](const char* start, const std::function<void(QuantizedMatrix&)>& damage) {
    const std::string error = error_after(damage);
    EXPECT_TRUE(error.starts_with(concat("ArgumentError: ", start))) << error;
  };
  using Matrix = QuantizedMatrix;
  EXPECT_EQ(error_after([](Matrix& m) { m.input_order = {3, 2, 0, 1}; }), "no error");
  expect("group_size", [](Matrix& m) { m.group_size = 0; });
  expect("out_features", [](Matrix& m) { m.out_features = -2; });
  expect("bits", [](Matrix& m) { m.bits = 5; });
  expect("codes: expected 2 x 4", [](Matrix& m) { m.codes.pop_back(); });
  expect("codes: expected values below 8", [](Matrix& m) { m.codes[7] = 8; });
  expect("zeros: expected 2 x 2", [](Matrix& m) { m.zeros.pop_back(); });
  expect("zeros: expected values below 8", [](Matrix& m) { m.zeros[0] = 8; });
  expect("scales: expected finite", [](Matrix& m) { m.scales[1] = std::numeric_limits<float>::infinity(); });
  expect("weight: expected zeros or offsets", [](Matrix& m) { m.offsets = m.scales; });
  expect("input_order: expected entries", [](Matrix& m) { m.input_order = {0, 1, 2, 4}; });
  expect("input_order: expected every input once, found 2 twice", [](Matrix& m) {
    m.input_order = {0, 1, 2, 2};
  });
  expect("input_order: expected every input once, found no 3", [](Matrix& m) {
    m.input_order = {0, 1, 2, -1};
  });
}

TEST(Join, StacksSymmetricAndIntegerZerosInAnyOrder) {
  std::array parts{random_matrix({3, 40, Element::int3, 16, ZeroKind::symmetric, 43}, 1),
                   random_matrix({2, 40, Element::int3, 16, ZeroKind::integer, 43}, 2),
                   random_matrix({1, 40, Element::int3, 16, ZeroKind::symmetric, 43}, 3)};
  std::vector<float> expected;
  for (QuantizedMatrix& part : parts) {
    part.input_order = parts[0].input_order;
    for (const float weight : dequantize(part)) expected.push_back(weight);
  }
  const QuantizedMatrix joined = stack_rows(std::array{&parts[0], &parts[1], &parts[2]});
  validate(joined);
  EXPECT_EQ(dequantize(joined), expected);
  EXPECT_TRUE(stack_rows(std::array{&parts[0], &parts[2]}).zeros.empty());
}

TEST(Join, InterleavesRows) {
  const QuantizedMatrix even = random_matrix({3, 40, Element::int4, 16, ZeroKind::offset}, 1);
  const QuantizedMatrix odd = random_matrix({3, 40, Element::int4, 16, ZeroKind::offset}, 2);
  const std::array sources{dequantize(even), dequantize(odd)};
  const std::vector<float> joined = dequantize(interleave_rows(even, odd));
  ASSERT_EQ(joined.size(), 6U * 40);
  for (std::size_t i = 0; i < joined.size(); ++i)
    EXPECT_EQ(joined[i], sources[i / 40 % 2][i / 80 * 40 + i % 40]);
}

TEST(Join, RefusesMatricesThatDiffer) {
  const QuantizedMatrix matrix = random_matrix({3, 32, Element::int4, 16}, 1);
  for (const WeightFormat& format :
       {WeightFormat{3, 48, Element::int4, 16}, WeightFormat{3, 32, Element::int8, 16},
        WeightFormat{3, 32, Element::int4, 32}, WeightFormat{3, 32, Element::int4, 16, ZeroKind::offset},
        WeightFormat{3, 32, Element::int4, 16, ZeroKind::symmetric, 32}}) {
    const QuantizedMatrix other = random_matrix(format, 2);
    EXPECT_FALSE(can_join(matrix, other));
    EXPECT_THROW(stack_rows(std::array{&matrix, &other}), ArgumentError);
  }
  EXPECT_THROW(interleave_rows(matrix, random_matrix({4, 32, Element::int4, 16}, 2)), ArgumentError);
  EXPECT_THROW(stack_rows({}), ArgumentError);
}

}  // namespace
}  // namespace halfbyte::layouts
