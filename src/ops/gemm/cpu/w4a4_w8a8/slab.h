// Rows on their way through an SVDQuant or W8A8 layer on the CPU.
#pragma once

#include <cstdint>

#include "ops/gemm/cpu/w4a4_w8a8/weights.h"
#include "weights/code_values.h"

namespace halfbyte::cpu {

/// The rows that are multiplied together.
inline constexpr int kSlabRows = 96;

/// Some columns of one row, ready for a GEMM. The same columns of a panel take 16 KiB once they are
/// expanded, so they stay in the L1 cache while the rows of a slab stream past.
struct alignas(64) RowChunk {
  static constexpr int kFloats = 128;
  static constexpr int kBytes = ResidualPanels::kLargestGroup;

  union {
    float floats[kFloats];
    std::int8_t bytes[kBytes];
  };

  // For each block of bytes: its scale, and what takes the bias of the unsigned weights out of its dot
  // product.
  float scales[kBytes / 16];
  std::int32_t corrections[kBytes / 16];
};

/// How a compute type lays out its rows.
struct ChunkLayout {
  explicit ChunkLayout(const LinearFormat& format)
      : floats(format.compute == Activations::floating || format.compute == Activations::fp8),
        columns(floats ? RowChunk::kFloats : RowChunk::kBytes),
        block_columns(static_cast<int>(group_size_of(format.weight_type(), columns))),
        residual_chunks(ceil_div(format.in_features, columns)),
        chunks(residual_chunks + ceil_div(format.rank, RowChunk::kFloats)) {
    // More products of 4 and 8 bits would overflow a 16-bit sum.
    if (format.compute == Activations::int8 && format.weight_type() == CodeType::int4) block_columns = 32;
  }

  bool floats;
  int columns;
  int block_columns;
  std::int64_t residual_chunks;
  std::int64_t chunks;  ///< The scaled down projection follows as floats.
};

/// Consecutive rows of a call on their way through a layer.
struct Slab {
  RowChunk* chunks;   ///< [chunks, rows]
  float* row_scales;  ///< [rows]
  float* z;           ///< [rows, z_stride]
  std::int64_t z_stride;
  std::int64_t first_row;
  int rows;
};

}  // namespace halfbyte::cpu
