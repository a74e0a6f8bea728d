// Checks of plain numbers. Each throws an ArgumentError of the form "<name>: expected ..., found ...".
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>
#include <string_view>

#include "core/check.h"

namespace halfbyte {

inline void check_range(std::string_view name, std::int64_t value, std::int64_t lowest,
                        std::int64_t highest = std::numeric_limits<std::int32_t>::max()) {
  if (value < lowest || value > highest) {
    fail(name, ": expected ", lowest, " to ", highest, ", found ", value);
  }
}

inline void check_positive(std::string_view name, double value) {
  if (!std::isfinite(value) || value <= 0) fail(name, ": expected a positive number, found ", value);
}

inline void check_not_negative(std::string_view name, float value) {
  if (!std::isfinite(value) || value < 0) {
    fail(name, ": expected a finite value of at least 0, found ", value);
  }
}

}  // namespace halfbyte
