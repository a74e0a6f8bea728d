// The linear kernels that exist and the shared memory that they take. Kernel choice and the launchers both
// read this, so it needs no CUDA.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "ops/gemm/cuda/weight_only/fp8_input.h"
#include "ops/gemm/cuda/weight_only/tile_layout.h"

namespace halfbyte::cuda {

enum class Family {
  gemv,   ///< sm_90a, a few tokens: each block takes whole rows of weights.
  wgmma,  ///< sm_90a, any number of tokens.
  mma,    ///< sm_80 and later, any number of tokens.
  fp8,    ///< sm_90a, many tokens, which are rounded to E4M3 like the weights.
};

/// The output tile of one block.
struct TileShape {
  int channels = 0;
  int tokens = 0;
  friend constexpr bool operator==(const TileShape&, const TileShape&) = default;
};

/// GEMMs that do not depend on each other can run side by side. The `first` lets the others start once the
/// kernel before it has ended, so they need not wait at their start. They wait at their end instead, for the
/// sake of the kernel after them.
enum class Company { alone, first, beside };

struct KernelConfig {
  Family family = Family::mma;
  TileShape tile;
  int splits = 1;  ///< Blocks of a cluster that divide K.

  /// 2 leaves half of each multiprocessor to the next kernel, which fetches its weights meanwhile.
  int blocks_per_sm = 1;

  bool fp8_operands = false;  ///< Of the wgmma family: 4-bit weights and the input are rounded to E4M3.
  Company company = Company::alone;  ///< Of the wgmma family.

  friend constexpr bool operator==(const KernelConfig&, const KernelConfig&) = default;
};

inline constexpr std::array<TileShape, 3> kMmaTiles{{{32, 16}, {64, 32}, {128, 64}}};
// clang-format off
inline constexpr std::array<TileShape, 13> kWgmmaTiles{{
    {64, 8}, {64, 16}, {64, 32},
    {128, 8}, {128, 16}, {128, 32}, {128, 64}, {128, 96}, {128, 128}, {128, 144}, {128, 192}, {128, 240},
    {128, 256}}};
// clang-format on

/// With 8-bit weights the widest tiles would have a ring of two stages, which takes a third longer.
constexpr bool has_wgmma_tile(int bits, TileShape tile) { return bits != 8 || tile.tokens <= 192; }

inline constexpr TileShape kFp8Tile{128, Fp8Input::kTileTokens};

/// Those of the wgmma tiles that also take `fp8_operands`.
inline constexpr std::array<TileShape, 2> kFp8OperandTiles{{{128, 128}, {128, 256}}};

/// Those of the wgmma tiles that also take grouped GEMMs, without dividing K.
inline constexpr std::array<TileShape, 5> kGroupedTiles{
    {{128, 16}, {128, 32}, {128, 64}, {128, 96}, {128, 144}}};

/// Calls `function.operator()<kChannels, kTokens>()` for the entry of `kTiles` that equals `tile`.
template <const auto& kTiles, std::size_t kIndex = 0, class Function>
void with_tile(TileShape tile, Function function) {
  if constexpr (kIndex < kTiles.size()) {
    if (tile != kTiles[kIndex]) return with_tile<kTiles, kIndex + 1>(tile, function);
    function.template operator()<kTiles[kIndex].channels, kTiles[kIndex].tokens>();
  }
}

inline constexpr int kMaxRingStages = 16;
inline constexpr int kConsumerWarps = 8;

/// A block's dynamic shared memory on Hopper: its share of 228 KiB, less 1 KiB that the system keeps and 1
/// KiB for barriers. A half leaves a little more, for a neighbour that `Grid::spreads`.
constexpr int hopper_shared_bytes(int blocks_per_sm) { return (blocks_per_sm == 1 ? 226 : 110) * 1024; }

/// Each consumer warp takes one weight tile of a stage, so with fewer than 128 channels the warps also divide
/// K.
HALFBYTE_HOST_DEVICE constexpr int warps_along_k(TileShape tile) {
  return kConsumerWarps * kTileChannels / tile.channels;
}

/// Whether two blocks of this wgmma tile fit a multiprocessor's registers.
HALFBYTE_HOST_DEVICE constexpr bool is_light(TileShape tile) { return tile.tokens <= 64; }

/// Whether a block of this wgmma tile that has a multiprocessor to itself still leaves room for the small
/// kernel that prepares activations, so that the two overlap.
HALFBYTE_HOST_DEVICE constexpr bool leaves_room(TileShape tile) { return tile.tokens <= 128; }

constexpr int wgmma_shared_bytes(const KernelConfig& config) {
  constexpr int kPreparingBytes = 30 * 1024;
  return hopper_shared_bytes(config.blocks_per_sm) -
         (config.blocks_per_sm == 1 && leaves_room(config.tile) ? kPreparingBytes : 0);
}

/// The wgmma stages that a tile's 128 columns fill. Dense weights are so large that a ring would otherwise
/// have only two.
HALFBYTE_HOST_DEVICE constexpr int stages_per_block(int bits, TileShape tile) {
  return bits == 16 && warps_along_k(tile) == 1 ? 2 : 1;
}

/// Whether two blocks that do not divide K share their activations. L2 could not feed dense weights
/// otherwise, and with 4 bits it saves power. Smaller tiles lose more to the pair's barriers than they gain.
HALFBYTE_HOST_DEVICE constexpr bool runs_in_pairs(int bits, TileShape tile) {
  return (bits == 16 && tile.tokens >= 128) || (bits == 4 && tile.tokens == 256);
}

/// The wgmma kernel's shared memory: `stages` blocks of activations, then as many of weights.
struct WgmmaMemory {
  int activation_bytes;  ///< In a stage.
  int weight_bytes;      ///< In a stage.
  int stages;
  int inbox_bytes;  ///< For the cluster's sum, which reuses the stages.

  constexpr WgmmaMemory(const KernelConfig& config, const TileLayout& layout)
      : activation_bytes(warps_along_k(config.tile) * config.tile.tokens * kTileColumns *
                         (config.fp8_operands ? 1 : 2) / stages_per_block(layout.bits, config.tile)),
        weight_bytes(kConsumerWarps * layout.tile_bytes() / stages_per_block(layout.bits, config.tile)),
        stages(std::min(wgmma_shared_bytes(config) / (activation_bytes + weight_bytes), kMaxRingStages)),
        inbox_bytes(ceil_div(config.tile.channels / kTileChannels, config.splits) *
                    (config.splits * warps_along_k(config.tile) - 1) * kTileChannels * config.tile.tokens *
                    4) {}

  constexpr int bytes() const { return stages * (activation_bytes + weight_bytes); }
  constexpr bool fits() const { return stages >= 2 && inbox_bytes <= bytes(); }
};

/// The gemv kernel's shared memory: `stages` runs of tiles, the activations, then slots of partial sums.
struct GemvMemory {
  static constexpr int kMaxTokens = 4;
  static constexpr int kSumSlots = 2;
  static constexpr int kMaxRingBytes = 192 * 1024;  ///< Leaves room for the short kernels before this one.
  static constexpr int kSlotBytes = kMaxTokens * kConsumerWarps * kTileChannels * 4;

  static HALFBYTE_HOST_DEVICE constexpr int tiles_per_warp(int bits) { return bits == 4 ? 2 : 1; }

  int round_bytes;  ///< One tile for each warp.
  int stage_bytes;
  int row_bytes;  ///< One token's activations, padded so that the rows start in different banks.

  int other_bytes;
  int stages;

  constexpr GemvMemory(const KernelConfig& config, const TileLayout& layout, int tokens)
      : round_bytes(kConsumerWarps * layout.tile_bytes()),
        stage_bytes(std::min(tiles_per_warp(layout.bits) * kConsumerWarps, layout.k_blocks) *
                    layout.tile_bytes()),
        row_bytes(layout.columns() * 2 + 16),
        other_bytes(tokens * row_bytes + kSumSlots * kSlotBytes),
        stages(std::min(
            std::min(hopper_shared_bytes(config.blocks_per_sm) - other_bytes, kMaxRingBytes) / stage_bytes,
            kMaxRingStages)) {}

  constexpr int bytes() const { return stages * stage_bytes + other_bytes; }
  constexpr bool fits() const { return stages >= 2; }
};

}  // namespace halfbyte::cuda
