// What the back ends of the RWKV-7 operators share beside the calls of halfbyte/rwkv_ops.h.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/arithmetic.h"
#include "halfbyte/rwkv_ops.h"

namespace halfbyte::rwkv {

inline constexpr float kDecayLimit = 0.60653066F;  ///< exp(-1/2)
inline constexpr float kLeastKeyNorm = 1e-12F;
inline constexpr int kHeadStateSize = kHeadSize * kHeadSize;

/// The rows and the columns that a GPU block takes of a product with many rows.
inline constexpr int kGpuTileSize = 128;
inline constexpr int kMaxProductSplits = 8;  ///< The most blocks that divide the K of such a tile.

/// Where GPU blocks divide a head, they hand on S r and each head's bonus as floats.
constexpr std::size_t split_update_bytes(std::int64_t rows, std::int64_t channels) {
  return rows * (channels + channels / kHeadSize) * sizeof(float);
}

/// A `Batch` with its defaults applied. It has at least one sequence.
struct Sequences {
  Sequences(const Batch& batch, std::int64_t rows)
      : starts(static_cast<const std::int32_t*>(batch.token_starts.data)),
        slots(static_cast<const std::int32_t*>(batch.slots.data)),
        lengths(static_cast<const std::int32_t*>(batch.lengths.data)),
        slot_stride(batch.slots.strides[0]),
        count(batch.sequences),
        mean_rows(static_cast<int>(rows / batch.sequences)),
        single_rows(rows == batch.sequences) {}

  HALFBYTE_HOST_DEVICE int first_row(int sequence) const {
    return starts == nullptr || single_rows ? sequence * mean_rows : starts[sequence];
  }
  HALFBYTE_HOST_DEVICE int end_row(int sequence) const { return first_row(sequence + 1); }

  HALFBYTE_HOST_DEVICE std::int64_t slot(int sequence) const {
    return slots == nullptr ? sequence : slots[sequence * slot_stride];
  }

  HALFBYTE_HOST_DEVICE bool fresh(int sequence) const {
    return lengths != nullptr && lengths[sequence] == end_row(sequence) - first_row(sequence);
  }

  HALFBYTE_HOST_DEVICE int owner(int row) const {
    if (starts == nullptr || single_rows) return row / mean_rows;
    int low = 0;
    for (int high = count; high - low > 1;) {
      const int middle = low + (high - low) / 2;
      (starts[middle] <= row ? low : high) = middle;
    }
    return low;
  }

  const std::int32_t* starts;
  const std::int32_t* slots;
  const std::int32_t* lengths;
  std::int64_t slot_stride;
  int count;
  int mean_rows;
  bool single_rows;  ///< A decode step, whose starts need not be read.
};

/// W[N, K] stored as K rows, so that the weights of one input can be fetched alone. Rows are padded to whole
/// panels. Dense rows are plain. Codes come in lines of 16 words, in which field p of word j is column
/// 16p + j: a shift and a mask turn a vector of any width into neighbouring columns.
struct InputRows {
  static constexpr int kPanelColumns = 128;
  static constexpr int kLineWords = 16;

  const std::byte* rows = nullptr;
  const float* scales = nullptr;        ///< [groups, padded_columns()]. Null if dense.
  const std::uint8_t* zeros = nullptr;  ///< As the scales. Null if dense or symmetric.
  int inputs = 0;
  int columns = 0;
  int bits = 16;                 ///< 4 or 8; 16 or 32 if dense.
  DType dtype = DType::float16;  ///< If dense.
  int group_size = 0;            ///< Inputs that share a scale. If dense, those that are summed in one go.

  HALFBYTE_HOST_DEVICE int padded_columns() const { return round_up(columns, kPanelColumns); }
  HALFBYTE_HOST_DEVICE std::int64_t row_bytes() const { return std::int64_t{padded_columns()} * bits / 8; }
  HALFBYTE_HOST_DEVICE int groups() const { return ceil_div(inputs, group_size); }

  /// The position of a code's lowest bit in its row.
  static constexpr std::int64_t code_bit(int bits, std::int64_t column) {
    const int line_columns = kLineWords * 32 / bits;
    return (column / line_columns * kLineWords + column % kLineWords) * 32 +
           column % line_columns / kLineWords * bits;
  }
};

}  // namespace halfbyte::rwkv
