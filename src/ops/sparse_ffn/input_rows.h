// Packs a matrix as `InputRows`.
#pragma once

#include <cstddef>
#include <memory>

#include "core/arithmetic.h"
#include "halfbyte/quantized_matrix.h"
#include "weights/format.h"

namespace halfbyte::rwkv {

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

struct PackedRows {
  InputRows view;
  std::shared_ptr<void> memory;
  std::size_t bytes = 0;
};

/// The memory that a matrix of this format takes.
std::size_t input_rows_bytes(const WeightFormat& format);

/// From a contiguous float host tensor [N, K], converted to `dtype`.
PackedRows pack_input_rows(const TensorView& weight, DType dtype, Device device);

/// From a valid matrix without an input order or offsets. Codes of 2 or 3 bits are widened to 4.
PackedRows pack_input_rows(const QuantizedMatrix& weight, Device device);

}  // namespace halfbyte::rwkv
