// The single-threaded pieces of SVDQuant and W8A8 layers. They are written in simd/scaled/.
#pragma once

#include <cstdint>

#include "core/code_values.h"
#include "cpu/scaled/panels.h"

namespace halfbyte::cpu {

/// The rows that are multiplied together, and those of them that are read together.
inline constexpr int kSlabRows = 96;
inline constexpr int kBatchRows = 8;

/// Some columns of one row, ready for a product. The same columns of a panel take 16 KiB once they are
/// expanded, so they stay in the L1 cache while the rows of a slab stream past.
struct alignas(64) RowChunk {
  static constexpr int kFloats = 128;
  static constexpr int kBytes = 512;

  union {
    float floats[kFloats];
    std::int8_t bytes[kBytes];
  };

  // For each block of bytes: its scale, and what takes the bias of the unsigned weights out of its dot
  // product.
  float scales[kBytes / 16];
  std::int32_t corrections[kBytes / 16];
};

/// How a route lays out its rows.
struct ChunkLayout {
  explicit ChunkLayout(const ScaledFormat& format)
      : floats(format.route == Activations::floating || format.route == Activations::fp8),
        columns(floats ? RowChunk::kFloats : RowChunk::kBytes),
        block_columns(static_cast<int>(group_size_of(format.weights, columns))),
        residual_chunks(ceil_div(format.in_features, columns)),
        chunks(residual_chunks + ceil_div(format.rank, RowChunk::kFloats)) {
    // More products of 4 and 8 bits would overflow a 16-bit sum.
    if (format.route == Activations::int8 && format.weights == CodeType::int4) block_columns = 32;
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

/// Up to `kBatchRows` rows of x, and what becomes of them.
struct RowBatch {
  const ActivationQuantizer& quantizer;
  TensorView x;
  ActivationCodes out;
  TensorView norm_weight;
  float norm_epsilon = 0;
};

/// For rows of x with so many columns.
inline std::int64_t batch_scratch_floats(std::int64_t columns) {
  return (kBatchRows + 1) * (round_up(columns, 128) + 16);
}

struct ScaledKernels {
  /// Writes all of `batch.out`.
  void (*quantize)(const RowBatch& batch, float* scratch);

  /// Each fills rows of the slab from `first`. `load_rows` passes the down projection through `batch.out`.
  void (*load_codes)(const ScaledFormat&, const ScaledCall&, const ActivationCodes&, const Slab&, int first);
  void (*load_rows)(const ScaledFormat&, const ScaledCall&, const RowBatch& batch, const Slab&, int first,
                    float* scratch);

  /// Writes a panel's columns of z.
  void (*multiply)(const ScaledPanels&, const ScaledCall&, const Slab&, std::int64_t panel);

  /// Applies to a row of z, in place, all that concerns no other row, and writes it to y unless attention
  /// follows. Before a requantization it also rounds the row.
  void (*finish)(const ScaledCall&, std::int64_t row, float* z, std::int64_t width);

  /// For one token and one head of `LinearAttention`. `sums` is [33, 32], and the value follows the key.
  void (*add_token)(const float* key, float* sums);
  void (*attend)(const float* query, const float* sums, float epsilon, const TensorView& y,
                 std::int64_t index);
};

}  // namespace halfbyte::cpu
