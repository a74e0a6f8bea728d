// Which output tiles, and which part of K, each block of a persistent GEMM works on.
#pragma once

#include "core/arithmetic.h"

namespace halfbyte::cuda {

struct OutputTile {
  int channel_tile;
  int token_tile;
};

/// Clusters of `splits` blocks take tiles in turn, and the blocks of a cluster divide K.
///
/// Tiles are numbered through bands of tokens, tokens fastest. The tiles in flight then share one band of
/// activations, which stays in L2 while the much smaller weights stream past it.
struct TileScheduler {
  int channel_tiles;
  int token_tiles;
  int band_tiles;  ///< Token tiles in a band.
  int stages;      ///< The pipeline stages that cover K.
  int splits;      ///< At most `stages`.

  HALFBYTE_HOST_DEVICE constexpr int tiles() const { return channel_tiles * token_tiles; }

  HALFBYTE_HOST_DEVICE constexpr OutputTile tile(int index) const {
    const int first_token_tile = index / (band_tiles * channel_tiles) * band_tiles;
    const int remaining = token_tiles - first_token_tile;
    const int width = remaining < band_tiles ? remaining : band_tiles;
    const int within_band = index - first_token_tile * channel_tiles;
    return {within_band / width, first_token_tile + within_band % width};
  }

  /// Split s covers the stages from `first_stage(s)` up to `first_stage(s + 1)`.
  HALFBYTE_HOST_DEVICE constexpr int first_stage(int split) const { return split * stages / splits; }
};

}  // namespace halfbyte::cuda
