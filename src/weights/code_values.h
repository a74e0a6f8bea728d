// The numbers that the codes of SVDQuant and W8A8 layers stand for, before any scale.
#pragma once

#include <cstdint>

#include "core/floats.h"
#include "core/minifloats.h"
#include "halfbyte/activation_codes.h"

namespace halfbyte {

/// The nearest value of a float type.
constexpr float round_to_dtype(float value, DType dtype) {
  return dtype == DType::float32 ? value : from_16_bits(to_16_bits(value, dtype), dtype);
}

/// A code of `SvdqWeights::residual`, whose integers are stored with half their range added.
constexpr float weight_value(CodeType type, std::uint8_t code) {
  return type == CodeType::e2m1 ? from_e2m1(code) : static_cast<float>(code - (1 << (bits_of(type) - 1)));
}

/// A nibble or a byte of `ActivationCodes`.
constexpr float activation_value(CodeType type, std::uint8_t code) {
  if (type == CodeType::e4m3) return from_e4m3(code);
  if (type == CodeType::uint4) return code;
  return weight_value(type, type == CodeType::e2m1 ? code : code ^ (1 << (bits_of(type) - 1)));
}

/// The nibble or byte of one column in a row of `ActivationCodes`.
constexpr std::uint8_t activation_code(CodeType type, const std::uint8_t* row, std::int64_t column) {
  return bits_of(type) == 8 ? row[column] : (row[column / 2] >> (column % 2 * 4)) & 15;
}

/// As in the enumeration.
constexpr const char* name_of(CodeType type) {
  constexpr const char* kNames[] = {"int4", "uint4", "e2m1", "int8", "e4m3"};
  return kNames[static_cast<int>(type)];
}

}  // namespace halfbyte
