#pragma once

#include <cstdint>

#include "core/product_call.h"

namespace halfbyte::cpu {

struct Kernels;

inline constexpr int kProductTileRows = 4;
inline constexpr int kProductTileColumns = 128;

/// A part of `out` that one thread sums. The edges of the matrix may cut it short.
struct ProductTile {
  std::int64_t matrix;
  std::int64_t first_row;
  std::int64_t first_column;
};

/// The scales and zeros of one group, for the columns of a tile.
struct TileParameters {
  float scales[kProductTileColumns];
  float zeros[kProductTileColumns];
};

void product(const ProductCall& call, const Kernels& kernels);

}  // namespace halfbyte::cpu
