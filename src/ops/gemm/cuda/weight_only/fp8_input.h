// Activations rounded to E4M3, as the FP8 GEMMs take them. It needs no CUDA.
//
// The codes are [tokens, columns], and each 16 are in the order in which a lane's words of a weight tile have
// their columns. Float32 scales follow them. A scale is the largest magnitude that it covers, over 448.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/arithmetic.h"
#include "ops/gemm/cuda/weight_only/tile_layout.h"

namespace halfbyte::cuda {

/// Lane t of a quad has elements 2t, 2t + 1, 2t + 8 and 2t + 9 of every 16, so those lie together.
HALFBYTE_HOST_DEVICE constexpr int fp8_place(int index) {
  return index / 16 * 16 + index % 8 / 2 * 4 + index % 16 / 8 * 2 + index % 2;
}

/// For FP8 weights: a scale for each 128 inputs of a token. The scales are [blocks of 128 inputs, tokens
/// rounded up to a tile].
struct Fp8Input {
  static constexpr int kTileTokens = 256;

  int tokens;
  int features;  ///< A multiple of 16.

  HALFBYTE_HOST_DEVICE constexpr int scale_pitch() const {
    return ceil_div(tokens, kTileTokens) * kTileTokens;
  }
  HALFBYTE_HOST_DEVICE constexpr std::size_t scales_byte() const {
    return std::size_t{1} * tokens * features;
  }
  constexpr std::size_t bytes() const {
    return scales_byte() + sizeof(float) * ceil_div(features, kTileColumns) * scale_pitch();
  }
};

/// For 4-bit weights: a scale for each token, and the weights' order of columns.
struct Fp8Rows {
  static constexpr int kMaxColumns = 96 * 1024;  ///< A row passes through shared memory in 16 bits.

  int tokens;
  int columns;  ///< A multiple of 16.

  HALFBYTE_HOST_DEVICE constexpr std::size_t scales_byte() const { return std::size_t{1} * tokens * columns; }
  constexpr std::size_t bytes() const { return scales_byte() + sizeof(float) * tokens; }
};

}  // namespace halfbyte::cuda
