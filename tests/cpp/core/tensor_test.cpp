#include "halfbyte/tensor.h"

#include "core/check.h"
#include "support/expectations.h"

namespace halfbyte::test {
namespace {

TEST(Tensor, DefaultIsNoTensorButEmptyIsOne) {
  EXPECT_FALSE(TensorView());
  EXPECT_EQ(TensorView().elements(), 0);
  const TensorView empty(nullptr, DType::float16, {0, 8});
  EXPECT_TRUE(empty);
  EXPECT_TRUE(empty.is_contiguous());
}

TEST(Tensor, SlicesKeepTheirStrides) {
  std::array<std::int32_t, 24> memory{};
  const TensorView whole(memory.data(), DType::int32, {2, 3, 4});
  EXPECT_EQ(whole.strides, (std::array<std::int64_t, 4>{12, 4, 1, 0}));
  const TensorView part = whole.slice(1, 1, 2);
  EXPECT_EQ(part.data, &memory[4]);
  EXPECT_EQ(shape_text(part), "[2, 2, 4]");
  EXPECT_FALSE(part.is_contiguous());
  EXPECT_TRUE(part.slice(0, 1, 1).is_contiguous());
  EXPECT_EQ(
      error_of([&] { check_contiguous("part", part); }),
      "ArgumentError: part: expected a contiguous tensor, found strides [12, 4, 1] for shape [2, 2, 4]");
}

TEST(Tensor, CountsBeyond32Bits) {
  EXPECT_EQ(TensorView(nullptr, DType::uint8, {1 << 20, 1 << 20}).elements(), std::int64_t{1} << 40);
}

TEST(Tensor, RefusesWrongShapesAndSlices) {
  EXPECT_EQ(error_of([] {
              TensorView(nullptr, DType::int8, {1, 1, 1, 1, 1});
            }),
            "ArgumentError: tensor: expected at most 4 axes, found 5");
  EXPECT_EQ(error_of([] {
              TensorView(nullptr, DType::int8, {2, -3});
            }),
            "ArgumentError: tensor: expected sizes of at least 0, found -3");
  EXPECT_EQ(error_of([] {
              TensorView(nullptr, DType::int8, {2, 3}).slice(1, 2, 2);
            }),
            "ArgumentError: slice: 2 indices from 2 on axis 1 do not fit shape [2, 3]");
}

}  // namespace
}  // namespace halfbyte::test
