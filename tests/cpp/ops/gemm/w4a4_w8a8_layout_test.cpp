// What the GPU's SVDQuant and W8A8 kernels decide on the host: row order, tiles, packing and kernel choice.
#include <gtest/gtest.h>

#include "bench/native/random_weights.h"
#include "ops/gemm/cuda/w4a4_w8a8/choice.h"
#include "ops/gemm/cuda/w4a4_w8a8/pack.h"
#include "ops/gemm/reference.h"
#include "weights/code_values.h"

namespace halfbyte::cuda::act_quant {
namespace {

TEST(SvdqLayout, GivesAThreadEightNeighbouringChannels) {
  for (int column = 0; column < 96; ++column) {
    const int lane = column % 8 / 2;
    const int index = column % 32 / 8 * 2 + column % 2;
    EXPECT_EQ(stored_row(column), column / 32 * 32 + 8 * lane + index);
    EXPECT_EQ(stored_row(stored_row(column)), column);
  }
}

TEST(SvdqLayout, TilesCoverEachOutputOnceAndKeepToTheirItemAndSide) {
  const Tiling tiling{.tokens = 390, .item_tokens = 130, .channels = 864, .seam = 288};
  // Whole tiles alone, a last round that is halved, and nothing but halves.
  for (const auto [blocks, clusters, task_count] :
       {std::array{1, 10, 30}, {1, 14, 32}, {2, 6, 18}, {2, 30, 30}}) {
    const TileTasks tasks = TileTasks::of(tiling, 1, blocks, clusters, 0);
    EXPECT_EQ(tasks.count(), task_count);
    std::vector<int> visits(std::size_t{390} * 864);
    for (int i = 0; i < tasks.count() * blocks; ++i) {
      const Tile tile = tasks.tile(tiling, i / blocks, i % blocks);
      EXPECT_EQ(tile.first_channel < 288, tile.end_channel <= 288);
      for (int token = tile.first_token; token < tile.end_token; ++token) {
        EXPECT_EQ(token / 130, tile.first_token / 130);
        for (int channel = tile.first_channel; channel < tile.end_channel; ++channel)
          ++visits.at(token * 864 + channel);
      }
    }
    EXPECT_EQ(std::ranges::count(visits, 1), std::ssize(visits));
  }
}

TEST(SvdqLayout, OnlyTilesWithASplitForEachHalfAreHalved) {
  const Tiling tiling{.tokens = 128, .item_tokens = 128, .channels = 3900};
  const int first = tiling.first_fine_tile();
  EXPECT_EQ(TileTasks::of(tiling, 1, 1, 12, first).count(), 16 + 4);
  EXPECT_EQ(TileTasks::of(tiling, 1, 1, 11, first).count(), 16);
  EXPECT_EQ(TileTasks::of(tiling, 1, 1, 11, 0).count(), 16 + 5);
  for (int channel = 128; channel < tiling.channels; channel += 128) {
    const bool starts_split = channel % kTileChannels == 0 || channel / kTileChannels >= first;
    EXPECT_EQ(tiling.projection_split(channel) - tiling.projection_split(channel - 1), int{starts_split});
  }
}

TEST(SvdqLayout, PackedWeightsComeBackExactly) {
  for (const CodeType type : {CodeType::int4, CodeType::e2m1, CodeType::int8}) {
    const LinearFormat format = svdq_format(45, 200, type, 24);
    SvdqWeights weights = reference::random_svdq_weights(format, 7);
    const PackedResidual packed = pack_residual(weights, format);
    ASSERT_TRUE(packed.exact_scales);
    QuantizedMatrix matrix = weights.residual;
    matrix.codes.clear();
    if (type != CodeType::int8) matrix.scales.clear();
    unpack_residual(packed, format, matrix);
    EXPECT_EQ(matrix.codes, weights.residual.codes);
    EXPECT_EQ(matrix.scales, weights.residual.scales);

    for (std::vector<float>* values : {&weights.low_rank.down, &weights.low_rank.up}) {
      for (float& value : *values) value = round_to_dtype(value, format.dtype);
    }
    const LowRank low_rank = unpack_low_rank(pack_low_rank(weights.low_rank, format), format);
    EXPECT_EQ(low_rank.down, weights.low_rank.down);
    EXPECT_EQ(low_rank.up, weights.low_rank.up);
  }
}

TEST(SvdqChoice, GoesByCardComputeTypeAndRows) {
  const GpuInfo hopper{.name = "H100", .compute_capability = 90, .hopper_kernels = true};
  const GpuInfo ampere{.name = "A100", .compute_capability = 80};
  const LinearFormat fp8 = svdq_format(64, 64, CodeType::int4, 32, false, DType::bfloat16, Activations::fp8);
  const LinearFormat int4 =
      svdq_format(64, 64, CodeType::int4, 32, false, DType::bfloat16, Activations::int4);
  const LinearFormat w8a8 = svdq_format(64, 64, CodeType::int8, 0, false, DType::bfloat16, Activations::int8);
  const auto chosen = [](const LinearFormat& format, ops::CallShape shape, const GpuInfo& gpu,
                         const char* name) {
    return ops::choose_kernel(ops::svdq_kernels(format, shape, gpu), name).name;
  };
  EXPECT_EQ(chosen(fp8, {4608}, hopper, ""), "wgmma-paired");
  EXPECT_EQ(chosen(fp8, {100}, hopper, ""), "wgmma");
  EXPECT_EQ(chosen(int4, {4608}, hopper, "mma"), "mma");
  EXPECT_EQ(chosen(int4, {4608}, ampere, ""), "mma");
  EXPECT_EQ(chosen(w8a8, {1}, ampere, ""), "gemv");
  EXPECT_EQ(chosen(w8a8, {.rows = 1, .svdq_stage = true}, ampere, ""), "mma");
  EXPECT_THROW(chosen(fp8, {1}, ampere, ""), UnsupportedError);
  EXPECT_THROW(chosen(fp8, {1}, hopper, "mma"), ArgumentError);
  EXPECT_THROW(chosen(w8a8, {4608}, hopper, "gemv"), ArgumentError);
  EXPECT_THROW(chosen(w8a8, {.rows = 1, .svdq_stage = true}, hopper, "gemv"), ArgumentError);
}

}  // namespace
}  // namespace halfbyte::cuda::act_quant
