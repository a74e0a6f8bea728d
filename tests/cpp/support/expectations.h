#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "halfbyte/tensor.h"

namespace halfbyte::test {

/// The largest relative error of rounding to this type.
double unit_roundoff(DType dtype);

struct Expected {
  std::vector<double> values;  ///< A NaN stands for an element that must be NaN.
  std::vector<double> tolerances;
  double relative_l2 = 0;  ///< Applies from 128 elements; of fewer, the norm says too little.
  std::int64_t columns = 1;
};

::testing::AssertionResult matches(std::span<const float> found, const Expected& expected);
::testing::AssertionResult same_bits(std::span<const float> found, std::span<const float> expected);

/// "<error type>: <message>" of what `action` throws, or "no error".
std::string error_of(const std::function<void()>& action);

}  // namespace halfbyte::test
