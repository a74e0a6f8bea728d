// The GPU's index maps and packing, which need no GPU.
#include <gtest/gtest.h>

#include <cstring>
#include <set>

#include "bench/native/random_weights.h"
#include "core/floats.h"
#include "device/cuda/tile_scheduler.h"
#include "halfbyte/error.h"
#include "ops/gemm/reference.h"
#include "ops/reference.h"
#include "support/formats.h"
#include "support/host_packer.h"
#include "weights/matrix.h"

namespace halfbyte::cuda {
namespace {

using enum ZeroKind;

struct Packed {
  QuantizedMatrix matrix;
  WeightFormat format;
  ExactParameters exact;
  PackedImage image;

  explicit Packed(const QuantizedMatrix& source)
      : matrix(layouts::to_kernel_format(source, kStepColumns, kTileColumns)),
        format(layouts::format_of(matrix)),
        image(pack_on_host({&matrix}, exact)) {}

  std::vector<float> weights() const {
    std::vector<float> values(format.out_features * format.in_features);
    unpack_weights(format, image, exact, values.data());
    return values;
  }

  std::uint16_t half_word(std::int64_t byte) const {
    std::uint16_t value = 0;
    std::memcpy(&value, &image.tiles[byte], sizeof value);
    return value;
  }

  /// A weight as the kernels compute it from the tile's bits, but without rounding.
  double as_kernel_sees(int channel, int column) const {
    const TileLayout layout = TileLayout::of(format);
    const std::int64_t tile = layout.tile_offset(channel / kTileChannels, column / kTileColumns);
    const int bit = code_bit(layout.bits, channel % kTileChannels, column % kTileColumns);
    const int unit = code_unit(layout.bits, channel);
    const int mask = ((1 << layout.bits) - 1) * unit;
    const auto parameter = [&](Plane plane, int absent) {
      const int group = column % kTileColumns * layout.groups / kTileColumns;
      return from_float16(layout.has(plane)
                              ? half_word(tile + layout.parameter_byte(plane, group, channel % kTileChannels))
                              : absent);
    };
    const double code = from_float16(half_word(tile + std::int64_t{bit} / 16 * 2) >> bit % 16 / 8 * 8 & mask);
    const double zero = parameter(Plane::zeros, unit << (layout.bits - 1));
    return ((code - zero) * parameter(Plane::scales, 0) + parameter(Plane::offsets, 0)) *
           image.affine[channel].scale;
  }
};

TEST(TileLayoutTest, CodesFillATileWithoutOverlap) {
  for (const int bits : {4, 8, 16}) {
    std::set<int> places;
    for (int i = 0; i < kTileChannels * kTileColumns; ++i) {
      const int bit = code_bit(bits, i / kTileColumns, i % kTileColumns);
      ASSERT_EQ(bit % bits, 0);
      places.insert(bit);
    }
    EXPECT_EQ(places.size(), kTileChannels * kTileColumns);
    EXPECT_EQ(*places.rbegin() + bits, 8 * code_bytes(bits));
  }
}

TEST(TileLayoutTest, UnpacksExactlyWhatWasPacked) {
  for (const int bits : {2, 3, 4, 8}) {
    for (const ZeroKind kind : {symmetric, integer, offset}) {
      for (const std::int64_t group : {16, 24, 64, 128, 256, 300}) {
        const QuantizedMatrix matrix =
            reference::random_matrix({37, 300, element_of(bits), group, kind, group == 64 ? 320 : 0}, 1);
        const Packed packed(matrix);
        EXPECT_TRUE(packed.weights() == reference::dequantize(matrix)) << bits << " bits, group " << group;
        EXPECT_TRUE(packed.exact.scales.empty()) << "float16 scales need no second copy";
      }
    }
  }
}

TEST(TileLayoutTest, UnpacksFloatCodesExactly) {
  for (const WeightFormat& format : std::vector<WeightFormat>{
           {37, 320, Element::e2m1, 16}, {37, 320, Element::e2m1, 32}, {37, 320, Element::e4m3, 128}}) {
    const QuantizedMatrix matrix = reference::random_matrix(format, 1);
    EXPECT_TRUE(Packed(matrix).weights() == reference::dequantize(matrix)) << "group " << format.group_size;
  }
}

TEST(TileLayoutTest, MaskedCodesTimesStoredScalesAreTheWeights) {
  for (const int bits : {4, 8}) {
    for (const ZeroKind kind : {symmetric, integer, offset}) {
      const Packed packed(reference::random_matrix({32, 256, element_of(bits), 32, kind}, 2));
      const std::vector<float> weights = reference::dequantize(packed.matrix);
      for (int i = 0; i < std::ssize(weights); ++i) {
        // Only an offset's remainder, at most half a step, is rounded.
        const double tolerance = kind == offset ? packed.matrix.scales[i / 32] * 0x1p-11 : 0;
        ASSERT_NEAR(packed.as_kernel_sees(i / 256, i % 256), weights[i], tolerance)
            << bits << " bits, at " << i;
      }
    }
  }
}

TEST(TileLayoutTest, KeepsScalesThatFloat16CannotHold) {
  QuantizedMatrix matrix = reference::random_matrix({16, 256, Element::int4, 128}, 3);
  matrix.scales[0] = 1.2345678e-30F;
  matrix.scales[5] = -3.0000002e20F;
  EXPECT_TRUE(Packed(matrix).weights() == reference::dequantize(matrix));
  matrix.scales[5] = 1e36F;
  EXPECT_THROW(Packed{matrix}, ArgumentError);
}

TEST(TileLayoutTest, OrdersMoreColumnsThan16BitsCount) {
  const QuantizedMatrix matrix =
      reference::random_matrix({2, 70001, Element::int4, 128, symmetric, 70016}, 4);
  EXPECT_TRUE(Packed(matrix).weights() == reference::dequantize(matrix));
}

TEST(TileLayoutTest, RefusesDenseWeightsThatOverflow) {
  const std::array<float, 2> weights{1, -70000};
  const TensorView view(weights.data(), DType::float32, {1, 2});
  ExactParameters exact;
  EXPECT_THROW(pack_on_host({.dense = view}, exact, DType::float16), ArgumentError);
  EXPECT_NO_THROW(pack_on_host({.dense = view}, exact, DType::bfloat16));
}

TEST(TileSchedulerTest, VisitsEveryTileOnce) {
  for (const int token_tiles : {1, 3, 4, 9}) {
    const TileScheduler scheduler{5, token_tiles, 4, 1, 1};
    std::set<std::pair<int, int>> seen;
    for (int index = 0; index < scheduler.tiles(); ++index) {
      const OutputTile tile = scheduler.tile(index);
      ASSERT_LT(tile.channel_tile, 5);
      ASSERT_LT(tile.token_tile, token_tiles);
      seen.emplace(tile.channel_tile, tile.token_tile);
    }
    EXPECT_EQ(seen.size(), 5 * token_tiles);
  }
}

TEST(TileSchedulerTest, GivesEverySplitAPartOfK) {
  for (int stages = 1; stages < 20; ++stages) {
    for (int splits = 1; splits <= stages; ++splits) {
      const TileScheduler scheduler{1, 1, 1, stages, splits};
      for (int split = 0; split < splits; ++split)
        ASSERT_LT(scheduler.first_stage(split), scheduler.first_stage(split + 1));
      ASSERT_EQ(scheduler.first_stage(0), 0);
      ASSERT_EQ(scheduler.first_stage(splits), stages);
    }
  }
}

}  // namespace
}  // namespace halfbyte::cuda
