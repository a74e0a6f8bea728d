// Searching a large table for a fault that it rarely has.
#pragma once

#include <cmath>
#include <cstdint>
#include <span>

namespace halfbyte::layouts {

/// Below this many elements, starting threads costs more than the work.
inline constexpr std::int64_t kParallelElements = std::int64_t{1} << 15;

/// The first index below `count` that `is_faulty`, or -1. The first pass has no exit, so it is vectorized.
/// An index stands for `elements` of the table.
template <class Predicate>
std::int64_t find_fault(std::int64_t count, Predicate is_faulty, std::int64_t elements = 1) {
  const bool large = count * elements >= 8 * kParallelElements;
  unsigned found = 0;
#pragma omp parallel for firstprivate(is_faulty) reduction(| : found) if (large)
  for (std::int64_t i = 0; i < count; ++i) found |= is_faulty(i) ? 1U : 0U;
  for (std::int64_t i = 0; found != 0 && i < count; ++i) {
    if (is_faulty(i)) return i;
  }
  return -1;
}

inline std::int64_t find_not_finite(std::span<const float> values) {
  return find_fault(std::ssize(values), [values](std::int64_t i) { return !std::isfinite(values[i]); });
}

}  // namespace halfbyte::layouts
