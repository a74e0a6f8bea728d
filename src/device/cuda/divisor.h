#pragma once

#include <bit>
#include <cstdint>

#include "core/arithmetic.h"

namespace halfbyte::cuda {

/// A positive number that the host has made quick to divide by. A GPU's own division takes about 25
/// instructions.
class Divisor {
 public:
  explicit constexpr Divisor(int value)
      : value_(value),
        shift_(31 + std::bit_width(value - 1U)),
        factor_(static_cast<std::uint32_t>(ceil_div(std::int64_t{1} << shift_, value))) {}

  // `number` is not negative.
  friend HALFBYTE_HOST_DEVICE constexpr int operator/(int number, const Divisor& by) {
    return static_cast<int>(std::uint64_t{static_cast<std::uint32_t>(number)} * by.factor_ >> by.shift_);
  }
  friend HALFBYTE_HOST_DEVICE constexpr int operator%(int number, const Divisor& by) {
    return number - number / by * by.value_;
  }

  HALFBYTE_HOST_DEVICE constexpr int value() const { return value_; }

 private:
  int value_;
  int shift_;
  std::uint32_t factor_;
};

}  // namespace halfbyte::cuda
