// Portable conversions between float and the 8- and 4-bit floats. They round to nearest, ties to even, and
// saturate.
#pragma once

#include <bit>
#include <cstdint>

namespace halfbyte {

inline constexpr float kLargestE4m3 = 448;
inline constexpr float kLargestE2m1 = 6;

/// E4M3 has no infinity; 0x7F and 0xFF are NaN.
constexpr float from_e4m3(std::uint8_t bits) {
  const std::uint32_t sign = (bits & 0x80U) << 24;
  const std::uint32_t rest = bits & 0x7FU;
  if (rest == 0x7FU) return std::bit_cast<float>(sign | 0x7FC00000U);
  if (rest >= 8) return std::bit_cast<float>(sign | ((rest << 20) + (120U << 23)));
  return std::bit_cast<float>(sign | std::bit_cast<std::uint32_t>(static_cast<float>(rest) * 0x1p-9F));
}

/// Keeps the sign of zero. A NaN stays one.
constexpr std::uint8_t to_e4m3(float value) {
  const std::uint32_t sign = (std::bit_cast<std::uint32_t>(value) >> 24) & 0x80U;
  const std::uint32_t rest = std::bit_cast<std::uint32_t>(value) & 0x7FFFFFFFU;
  if (rest > 0x7F800000U) return 0x7F;
  const auto magnitude = std::bit_cast<float>(rest);
  if (magnitude >= kLargestE4m3) return static_cast<std::uint8_t>(sign | 0x7EU);
  if (magnitude < 0x1p-6F) {
    // Floats next to 2^14 are 2^-9 apart, as the subnormals are, so the addition does the rounding.
    return static_cast<std::uint8_t>(sign | (std::bit_cast<std::uint32_t>(magnitude + 0x1p14F) & 0xFU));
  }
  return static_cast<std::uint8_t>(sign | ((rest - (120U << 23) + 0x7FFFFU + ((rest >> 20) & 1U)) >> 20));
}

/// Bit 3 is the sign, and the others count through 0, 0.5, 1, 1.5, 2, 3, 4, 6.
constexpr float from_e2m1(std::uint8_t nibble) {
  const std::uint32_t rest = nibble & 7U;
  const float magnitude =
      rest < 2 ? 0.5F * static_cast<float>(rest) : std::bit_cast<float>((rest << 22) + (126U << 23));
  return (nibble & 8U) != 0 ? -magnitude : magnitude;
}

/// Zero is written without a sign, and so is a NaN, which E2M1 lacks.
constexpr std::uint8_t to_e2m1(float value) {
  const float magnitude = value < 0 ? -value : value;
  // The midpoints between neighbours. A tie goes up where that leads to an even code.
  const int code = int{magnitude > 0.25F} + int{magnitude >= 0.75F} + int{magnitude > 1.25F} +
                   int{magnitude >= 1.75F} + int{magnitude > 2.5F} + int{magnitude >= 3.5F} +
                   int{magnitude > 5};
  return static_cast<std::uint8_t>(value < 0 && code != 0 ? code | 8 : code);
}

/// 2^(bits - 127). There is no zero, and 255 is NaN.
constexpr float from_e8m0(std::uint8_t bits) {
  if (bits == 0) return 0x1p-127F;
  return std::bit_cast<float>(bits == 0xFF ? 0x7FC00000U : std::uint32_t{bits} << 23);
}

constexpr bool is_e4m3_nan(std::uint8_t bits) { return (bits & 0x7FU) == 0x7FU; }

/// E2M1 at 4 bits, E4M3 at 8.
constexpr float from_float_code(int bits, std::uint8_t code) {
  return bits == 4 ? from_e2m1(code) : from_e4m3(code);
}
constexpr float largest_float_code(int bits) { return bits == 4 ? kLargestE2m1 : kLargestE4m3; }

}  // namespace halfbyte
