// Integer helpers for host and device code.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define HALFBYTE_HOST_DEVICE __host__ __device__
#else
#define HALFBYTE_HOST_DEVICE
#endif

namespace halfbyte {

template <class A, class B>
HALFBYTE_HOST_DEVICE constexpr auto ceil_div(A value, B divisor) {
  return (value + divisor - 1) / divisor;
}

template <class A, class B>
HALFBYTE_HOST_DEVICE constexpr auto round_up(A value, B multiple) {
  return ceil_div(value, multiple) * multiple;
}

/// The random bits number `counter` of the sequence `seed` (the SplitMix64 generator).
HALFBYTE_HOST_DEVICE constexpr std::uint64_t random_bits(std::uint64_t seed, std::uint64_t counter) {
  std::uint64_t bits = seed + (counter + 1) * 0x9E3779B97F4A7C15ULL;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL;
  return bits ^ (bits >> 31);
}

/// A float strictly between 0 and 1.
HALFBYTE_HOST_DEVICE constexpr float random_unit(std::uint64_t seed, std::uint64_t counter) {
  return (static_cast<float>(random_bits(seed, counter) >> 41) + 0.5F) * 0x1p-23F;
}

}  // namespace halfbyte
