#include "support/expectations.h"

#include <bit>
#include <cmath>

#include "core/check.h"

namespace halfbyte::test {

using ::testing::AssertionFailure;
using ::testing::AssertionResult;
using ::testing::AssertionSuccess;

double unit_roundoff(DType dtype) {
  if (dtype == DType::float32) return 0x1p-24;
  return dtype == DType::float16 ? 0x1p-11 : 0x1p-8;
}

AssertionResult matches(std::span<const float> found, const Expected& expected) {
  if (found.size() != expected.values.size()) {
    return AssertionFailure() << found.size() << " elements instead of " << expected.values.size();
  }
  const auto position = [&](std::int64_t i) {
    return concat('[', i / expected.columns, ", ", i % expected.columns, ']');
  };
  std::int64_t wrong = 0;
  std::int64_t last = 0;
  std::string examples;
  double squared_error = 0;
  double squared_norm = 0;
  for (std::int64_t i = 0; i < std::ssize(found); ++i) {
    const double value = expected.values[i];
    if (std::isnan(value) ? std::isnan(found[i]) : std::isinf(value) && found[i] == value) continue;
    const double error = std::abs(found[i] - value);
    squared_error += error * error;
    squared_norm += value * value;
    if (std::isfinite(error) && error <= expected.tolerances[i]) continue;
    last = i;
    if (++wrong <= 3) {
      examples +=
          concat(position(i), " is ", found[i], ", not ", value, " +- ", expected.tolerances[i], "; ");
    }
  }
  const double relative_l2 = std::sqrt(squared_error / squared_norm);
  if (wrong > 0) {
    return AssertionFailure() << wrong << " of " << found.size() << " are wrong: " << examples
                              << "the last is " << position(last) << "; relative L2 error " << relative_l2;
  }
  if (found.size() >= 128 && relative_l2 > expected.relative_l2) {
    return AssertionFailure() << "relative L2 error " << relative_l2 << " exceeds " << expected.relative_l2;
  }
  return AssertionSuccess();
}

AssertionResult same_bits(std::span<const float> found, std::span<const float> expected) {
  if (found.size() != expected.size()) {
    return AssertionFailure() << found.size() << " elements instead of " << expected.size();
  }
  for (std::size_t i = 0; i < found.size(); ++i) {
    if (std::bit_cast<std::uint32_t>(found[i]) != std::bit_cast<std::uint32_t>(expected[i])) {
      return AssertionFailure() << "element " << i << " is " << found[i] << ", not " << expected[i];
    }
  }
  return AssertionSuccess();
}

std::string error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const ArgumentError& error) {
    return concat("ArgumentError: ", error.what());
  } catch (const CheckpointError& error) {
    return concat("CheckpointError: ", error.what());
  } catch (const UnsupportedError& error) {
    return concat("UnsupportedError: ", error.what());
  } catch (const DeviceError& error) {
    return concat("DeviceError: ", error.what());
  } catch (const OutOfMemoryError& error) {
    return concat("OutOfMemoryError: ", error.what());
  }
  return "no error";
}

}  // namespace halfbyte::test
