// The bytes that a GPU packs, against those of the host's reference.
#include <gtest/gtest.h>

#include "bench/native/random_weights.h"
#include "halfbyte/error.h"
#include "ops/gemm/packing.h"
#include "support/backends.h"
#include "support/host_packer.h"

namespace halfbyte::test {
namespace {

using enum ZeroKind;

class GpuPackingTest : public BackendTest {
 protected:
  /// Its memory starts out poisoned, and is followed by a guard.
  LinearOptions options() {
    return {.device = GetParam().device, .allocate = [this](std::size_t bytes) {
              bytes_ = bytes;
              memory_ = runtime().allocate(bytes + kGuardBytes);
              runtime().fill(memory_.get(), 0xFF, bytes + kGuardBytes, {});
              return memory_;
            }};
  }

  /// Whether the last layer's memory is what the host makes of the matrix.
  bool holds(const ops::HostMatrix& matrix) const {
    cuda::ExactParameters exact;
    const cuda::PackedImage image = cuda::pack_on_host(matrix, exact);
    std::vector<std::byte> expected = image.tiles;
    for (const auto table : {std::as_bytes(std::span(image.affine)), std::as_bytes(std::span(image.order))})
      expected.insert(expected.end(), table.begin(), table.end());
    expected.resize(expected.size() + kGuardBytes, std::byte{0xFF});
    std::vector<std::byte> found(bytes_ + kGuardBytes);
    runtime().copy_now(found.data(), memory_.get(), found.size());
    return found == expected;
  }

  bool packs_dense(const WeightFormat& format) {
    const std::vector<std::byte> memory = reference::random_dense_matrix(format, 1);
    const TensorView weight(memory.data(), format.dense_dtype(), {format.out_features, format.in_features});
    ops::pack_dense_linear(weight, {}, DType::float16, options());
    return holds({.dense = weight});
  }

 private:
  static constexpr std::size_t kGuardBytes = 4096;
  std::shared_ptr<void> memory_;
  std::size_t bytes_ = 0;
};

TEST_P(GpuPackingTest, SmallMatricesOfEveryFormat) {
  std::vector<WeightFormat> formats{{83, 288, Element::e2m1, 16},
                                    {83, 288, Element::e2m1, 32},
                                    {83, 301, Element::e4m3, 64},
                                    {83, 301, Element::e4m3, 301}};
  for (const int bits : {2, 3, 4, 8}) {
    for (const ZeroKind kind : {symmetric, integer, offset}) {
      for (const std::int64_t group : {16, 24, 128, 301})
        formats.push_back({83, 301, integer_element(bits), group, kind, group == 128 ? 330 : 0});
    }
  }
  const std::vector<float> bias = random_floats(83, 2);
  for (const WeightFormat& format : formats) {
    SCOPED_TRACE(testing::Message() << "format " << &format - formats.data());
    const QuantizedMatrix matrix = reference::random_matrix(format, 1);
    ops::pack_linear(matrix, bias, options());
    EXPECT_TRUE(holds({.codes = &matrix, .bias = bias}));

    QuantizedMatrix tables = matrix;
    const layouts::CodeReader codes = layouts::take_codes(tables);
    ops::pack_linear(tables, codes, bias, options());
    EXPECT_TRUE(holds({.codes = &matrix, .bias = bias}));
  }
  for (const Element element : {Element::float16, Element::bfloat16, Element::float32})
    EXPECT_TRUE(packs_dense({83, 301, element}));
}

TEST_P(GpuPackingTest, SmallBuffersAreReusedOrReplaced) {
  EXPECT_TRUE(packs_dense({1100, 16300, Element::float16})) << "three runs through two buffers";
  EXPECT_TRUE(packs_dense({3, 530000, Element::float16})) << "a panel that no buffer holds";
}

TEST_P(GpuPackingTest, SmallLayerFollowsOneThatFailedHalfway) {
  std::vector<float> weights(std::size_t{17} * 270000);
  weights.back() = 1e6F;
  const TensorView weight(weights.data(), DType::float32, {17, 270000});
  EXPECT_THROW(ops::pack_dense_linear(weight, {}, DType::float16, options()), ArgumentError);
  EXPECT_TRUE(packs_dense({83, 301, Element::float16}));
}

HALFBYTE_INSTANTIATE(GpuPackingTest, std::vector{untyped_backends().front()});

}  // namespace
}  // namespace halfbyte::test
