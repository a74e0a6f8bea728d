// Which output tiles, and which part of K, each block of a persistent GEMM works on.
#pragma once

#include <algorithm>
#include <cstdint>
#include "core/arithmetic.h"

namespace halfbyte::cuda {

struct OutputTile {
  int channel_tile;
  int token_tile;
};

/// The tokens of one tile, and the matrix that multiplies them. It may have none.
struct TokenTile {
  int matrix;
  int first;
  int end;
};

/// The rows of each matrix in a grouped GEMM, which are known only on the device.
///
/// The tiles of matrix i are numbered from row_starts[i] / tile_tokens + i. That leaves room for all of them,
/// without a sum over the earlier matrices, so a tile is found by bisection. Some numbers stay empty.
struct RowGroups {
  const std::int32_t* row_starts = nullptr;  ///< Null for one matrix that takes all rows.
  int matrices = 1;
  bool settled = false;  ///< As `GemmCall::settled_row_starts`.

  HALFBYTE_HOST_DEVICE constexpr int token_tiles(int tokens, int tile_tokens) const {
    return row_starts == nullptr ? ceil_div(tokens, tile_tokens) : tokens / tile_tokens + matrices;
  }

  HALFBYTE_HOST_DEVICE constexpr TokenTile tile(int index, int tokens, int tile_tokens) const {
    if (row_starts == nullptr) return {0, index * tile_tokens, tokens};
    const auto start = [&](int matrix) { return std::clamp(row_starts[matrix], 0, tokens); };
    int matrix = 0;
    for (int end = matrices; end - matrix > 1;) {
      const int middle = (matrix + end) / 2;
      (start(middle) / tile_tokens + middle <= index ? matrix : end) = middle;
    }
    const int earlier_tiles = index - matrix - start(matrix) / tile_tokens;
    return {matrix, start(matrix) + earlier_tiles * tile_tokens, earlier_tiles < 0 ? 0 : start(matrix + 1)};
  }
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
