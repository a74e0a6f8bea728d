#pragma once

#include <cstdint>
#include "halfbyte/tensor.h"

namespace halfbyte {

enum class ZeroKind { symmetric, integer, offset };

/// A weight matrix without its values: enough to choose its kernels and to know its size.
struct WeightFormat {
  std::int64_t out_features = 0;
  std::int64_t in_features = 0;
  int bits = 4;                 ///< 2, 3, 4 or 8; 16 or 32 if dense.
  std::int64_t group_size = 0;  ///< Unused if dense.
  ZeroKind zero_kind = ZeroKind::symmetric;
  std::int64_t ordered_columns = 0;    ///< The length of the input order; 0 if there is none.
  DType dense_dtype = DType::float16;  ///< Unused if quantized.
  bool int8_inputs = false;            ///< A W8A8 layer.

  constexpr bool dense() const { return bits >= 16; }
  constexpr std::int64_t columns() const { return ordered_columns > 0 ? ordered_columns : in_features; }
};

}  // namespace halfbyte
