// E2M1 and E4M3 codes in a tile, and their way to 16-bit floats.
//
// Put a code's sign, exponent and mantissa where a 16-bit float has its own, with zeros above the exponent.
// The result is exact, subnormals included, but too small by a power of two:
//
//              bfloat16                     float16
//     E2M1     bits 15 and 8 to 6, 2^-126   bits 15 and 11 to 9, 2^-14
//     E4M3     bits 15 and 10 to 4, 2^-120  bits 15 and 13 to 7, 2^-8
//
// Packing scatters the codes' bits over a word so that few shifts and masks bring them to bfloat16's places:
// 9 for four pairs of E2M1, and 5 for two pairs of E4M3. float16 takes two more for each pair.
//
// One multiplication by the scale then gives the weight, and takes the power of two out. Each channel's
// scales are divided by a power of two that the epilogue puts back, together with the channel scale, in
// float32.
//
// E4M3 codes have float16 scales, with the channel's largest from 2^8 to 2^9. E2M1 codes have a byte for a
// scale: the exponent and three mantissa bits of a positive float16, with the channel's largest from 2^15 to
// 2^16. That holds all of E4M3, and 30 powers of two. Their product has six significant bits, so it is exact
// in bfloat16, and in float16 unless a scale is 2^21 times smaller than the channel's largest.
#pragma once

#include <cstdint>

#include "core/arithmetic.h"

namespace halfbyte::cuda {

/// The bits that a pair of codes has as two bfloat16.
HALFBYTE_HOST_DEVICE constexpr std::uint32_t float_pair_mask(int bits) {
  return bits == 4 ? 0x81C081C0U : 0x87F087F0U;
}

/// The bits of a word's last pair that are stored four places lower. Its other bits are four places higher.
HALFBYTE_HOST_DEVICE constexpr std::uint32_t lowered_mask(int bits) {
  return bits == 4 ? 0x81808180U : 0x80F080F0U;
}

/// Pair `index` of a word, as two bfloat16.
HALFBYTE_HOST_DEVICE constexpr std::uint32_t float_pair(int bits, std::uint32_t word, int index) {
  const std::uint32_t mask = float_pair_mask(bits);
  if (index == 0) return word & mask;
  if (index == 16 / bits - 1)
    return (word << 4 & lowered_mask(bits)) | (word >> 4 & (mask ^ lowered_mask(bits)));
  return (index == 1 ? word << 6 : word >> 6 | word << 26) & mask;
}

/// The inverse: the bits of a word that hold this pair.
constexpr std::uint32_t placed_float_pair(int bits, std::uint32_t pair, int index) {
  if (index == 0) return pair;
  if (index == 16 / bits - 1) return (pair & lowered_mask(bits)) >> 4 | (pair & ~lowered_mask(bits)) << 4;
  return index == 1 ? pair >> 6 : pair << 6 | pair >> 26;
}

/// A code as one half of a pair, and back.
constexpr std::uint32_t float_half(int bits, std::uint32_t code) {
  return code >> (bits - 1) << 15 | (code & ((1U << (bits - 1)) - 1)) << (bits == 4 ? 6 : 4);
}
constexpr std::uint32_t code_of_half(int bits, std::uint32_t half) {
  return (half >> 15 & 1) << (bits - 1) | (half & 0x7FFF) >> (bits == 4 ? 6 : 4);
}

/// The binary exponent of a channel's largest stored scale.
constexpr int top_scale_exponent(int bits) { return bits == 4 ? 15 : 8; }

/// A code as a float16 is its value times two to this power.
constexpr int float_code_exponent(int bits) { return bits == 4 ? -14 : -8; }

/// A scale byte, shifted left by this, is a float16.
inline constexpr int kScaleByteShift = 7;

}  // namespace halfbyte::cuda
