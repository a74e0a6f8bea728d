// Packs a matrix as `InputRows`.
#pragma once

#include <cstddef>
#include <memory>

#include "core/operands.h"
#include "core/rwkv_operands.h"

namespace halfbyte::rwkv {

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
