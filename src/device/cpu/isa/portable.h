// The vector layer for any processor: the compiler's generic 128-bit vectors. It also documents the layer.
#pragma once

#include "device/cpu/prelude.h"

#define HALFBYTE_END_SIMD

namespace halfbyte::cpu {
namespace {

constexpr int kLanes = 4;
using Floats = float __attribute__((vector_size(16)));
using Ints = std::int32_t __attribute__((vector_size(16)));
using Words = std::uint32_t __attribute__((vector_size(16)));
using Shorts = std::int16_t __attribute__((vector_size(16)));
using UnsignedShorts = std::uint16_t __attribute__((vector_size(16)));
using Halves = std::uint16_t __attribute__((vector_size(8)));

/// The vectors of a row, and the rows, whose sums fit in the registers.
constexpr int kTileVectors = 2;
constexpr int kFloatTileRows = 4;
constexpr int kInt8TileRows = 3;

/// a * b + c, fused or not.
HALFBYTE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

/// One 16-bit number into each lane, and back.
HALFBYTE_INLINE Words widen(Halves halves) { return __builtin_convertvector(halves, Words); }
HALFBYTE_INLINE Halves narrow(Words words) { return __builtin_convertvector(words, Halves); }

HALFBYTE_INLINE Floats float16_to_floats(Halves halves) {
  const Words bits = widen(halves);
  const Ints rest = Ints(bits & 0x7FFF);
  const Ints normal = (rest << 13) + (112 << 23);
  const Ints subnormal = Ints(__builtin_convertvector(rest, Floats) * 0x1p-24F);
  const Ints magnitude = (rest < 0x0400 ? subnormal : normal) | ((rest >= 0x7C00) & 0x7F800000);
  return Floats(Words(magnitude) | (bits >> 15 << 31));
}

HALFBYTE_INLINE Halves floats_to_float16(Floats values) {
  return Halves{to_float16(values[0]), to_float16(values[1]), to_float16(values[2]), to_float16(values[3])};
}

/// Stores lanes from -127 to 127 as bytes.
HALFBYTE_INLINE void store_bytes(std::int8_t* to, Ints values) {
  for (int i = 0; i < kLanes; ++i) to[i] = static_cast<std::int8_t>(values[i]);
}

HALFBYTE_INLINE Shorts even_products(Words codes, Words x) {
  return Shorts(codes & 0x00FF00FF) * (Shorts(UnsignedShorts(x) << 8) >> 8);
}
HALFBYTE_INLINE Shorts odd_products(Words codes, Words x) {
  return Shorts(UnsignedShorts(codes) >> 8) * (Shorts(x) >> 8);
}

/// A running `dot_nibbles`, which may be narrower than 32 bits.
using NibbleSums = Shorts;

HALFBYTE_INLINE Ints total(NibbleSums sums) { return (Ints(Words(sums) << 16) >> 16) + (Ints(sums) >> 16); }

/// Adds to each lane the products of its four unsigned bytes in `codes` and its four signed bytes in `x`.
HALFBYTE_INLINE Ints dot_bytes(Ints sums, Words codes, Words x) {
  return sums + total(even_products(codes, x)) + total(odd_products(codes, x));
}

/// The same for codes below 16, and at most 8 times over: 8 * 2 * 15 * 127 fits 16 bits. Codes
/// up to 30 allow 4 times.
HALFBYTE_INLINE NibbleSums dot_nibbles(NibbleSums sums, Words codes, Words x) {
  return sums + even_products(codes, x) + odd_products(codes, x);
}

/// Replaces each byte, which is below 16, with that entry of the table.
HALFBYTE_INLINE Words look_up_bytes(const std::uint8_t (&table)[16], Words indices) {
  using Bytes = std::uint8_t __attribute__((vector_size(16)));
  auto bytes = Bytes(indices);
  for (int i = 0; i < 4 * kLanes; ++i) bytes[i] = table[bytes[i]];
  return Words(bytes);
}

}  // namespace
}  // namespace halfbyte::cpu
