// Portable conversions between float and the 16-bit formats. All round to nearest, ties to even.
#pragma once

#include <bit>
#include <cstdint>
#include <vector>

#include "halfbyte/tensor.h"

namespace halfbyte {

constexpr float from_bfloat16(std::uint16_t bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16); }

constexpr std::uint16_t to_bfloat16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  if ((bits & 0x7FFFFFFFU) > 0x7F800000U) return 0x7FC0;
  return static_cast<std::uint16_t>((bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16);
}

constexpr float from_float16(std::uint16_t bits) {
  const std::uint32_t sign = (bits & 0x8000U) << 16;
  const std::uint32_t rest = bits & 0x7FFFU;
  if (rest >= 0x7C00U) return std::bit_cast<float>(sign | 0x7F800000U | (rest << 13));
  if (rest >= 0x0400U) return std::bit_cast<float>(sign | ((rest << 13) + (112U << 23)));
  return std::bit_cast<float>(sign | std::bit_cast<std::uint32_t>(static_cast<float>(rest) * 0x1p-24F));
}

constexpr std::uint16_t to_float16(float value) {
  const std::uint32_t sign = (std::bit_cast<std::uint32_t>(value) >> 16) & 0x8000U;
  const std::uint32_t rest = std::bit_cast<std::uint32_t>(value) & 0x7FFFFFFFU;
  const auto magnitude = std::bit_cast<float>(rest);
  if (rest > 0x7F800000U) return 0x7E00;
  if (magnitude >= 65520.0F) return static_cast<std::uint16_t>(sign | 0x7C00U);
  if (magnitude < 0x1p-14F) {
    // Floats next to 0.5 are 2^-24 apart, as subnormal halves are, so the addition does the rounding.
    return static_cast<std::uint16_t>(sign | (std::bit_cast<std::uint32_t>(magnitude + 0.5F) & 0x7FFU));
  }
  return static_cast<std::uint16_t>(sign | ((rest - (112U << 23) + 0xFFFU + ((rest >> 13) & 1U)) >> 13));
}

constexpr bool is_float(DType dtype) {
  return dtype == DType::float32 || dtype == DType::float16 || dtype == DType::bfloat16;
}

/// `dtype` is float16 or bfloat16.
constexpr float from_16_bits(std::uint16_t bits, DType dtype) {
  return dtype == DType::float16 ? from_float16(bits) : from_bfloat16(bits);
}

constexpr std::uint16_t to_16_bits(float value, DType dtype) {
  return dtype == DType::float16 ? to_float16(value) : to_bfloat16(value);
}

/// Element `index` of an array of any float type.
inline float load_float(const void* data, DType dtype, std::int64_t index) {
  if (dtype == DType::float32) return static_cast<const float*>(data)[index];
  return from_16_bits(static_cast<const std::uint16_t*>(data)[index], dtype);
}

inline void store_float(void* data, DType dtype, std::int64_t index, float value) {
  if (dtype == DType::float32) {
    static_cast<float*>(data)[index] = value;
  } else {
    static_cast<std::uint16_t*>(data)[index] = to_16_bits(value, dtype);
  }
}

/// The elements of a contiguous host tensor of any float type.
inline std::vector<float> to_floats(const TensorView& tensor) {
  std::vector<float> values(tensor.elements());
  for (std::int64_t i = 0; i < std::ssize(values); ++i) values[i] = load_float(tensor.data, tensor.dtype, i);
  return values;
}

}  // namespace halfbyte
