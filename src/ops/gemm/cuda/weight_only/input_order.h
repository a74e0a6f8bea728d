// The column that each input goes to, for weights whose columns are not in the inputs' order.
#pragma once

#include <cstdint>

#include "core/arithmetic.h"
#include "weights/format.h"

namespace halfbyte::cuda {

/// Stored as 16-bit halves, since every block of a GEMM reads it and few layers need the upper ones. Each
/// array is padded to whole vectors of 8.
struct InputOrder {
  const std::uint16_t* low = nullptr;   ///< Null if input k is column k.
  const std::uint16_t* high = nullptr;  ///< Null if all are zero.

  static constexpr bool has_high(const WeightFormat& format) { return format.ordered_columns > 1 << 16; }
  static constexpr std::int64_t pitch(const WeightFormat& format) { return round_up(format.in_features, 8); }

  /// The length of both arrays together.
  static constexpr std::int64_t size(const WeightFormat& format) {
    return format.ordered_columns == 0 ? 0 : pitch(format) * (has_high(format) ? 2 : 1);
  }

  static constexpr InputOrder at(const std::uint16_t* data, const WeightFormat& format) {
    return {size(format) > 0 ? data : nullptr, has_high(format) ? data + pitch(format) : nullptr};
  }

  HALFBYTE_HOST_DEVICE constexpr std::int64_t operator[](std::int64_t input) const {
    return low == nullptr ? input : low[input] | (high == nullptr ? 0 : high[input] << 16);
  }
};

}  // namespace halfbyte::cuda
