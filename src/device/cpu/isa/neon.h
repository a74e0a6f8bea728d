// The vector layer for AArch64 with the dot product instructions. portable.h says what each name means.
#pragma once

#include <arm_neon.h>

#include "device/cpu/prelude.h"

// Naming an architecture would take features away from a build that already has these.
#ifndef __ARM_FEATURE_DOTPROD
#ifdef __clang__
HALFBYTE_BEGIN_TARGET("dotprod")
#else
HALFBYTE_BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif
#define HALFBYTE_END_SIMD HALFBYTE_END_TARGET
#else
#define HALFBYTE_END_SIMD
#endif

namespace halfbyte::cpu {
namespace {

constexpr int kLanes = 4;
using Floats = float __attribute__((vector_size(16)));
using Ints = std::int32_t __attribute__((vector_size(16)));
using Words = std::uint32_t __attribute__((vector_size(16)));
using NibbleSums = Ints;
using Halves = std::uint16_t __attribute__((vector_size(8)));

constexpr int kTileVectors = 4;
constexpr int kFloatTileRows = 4;
constexpr int kInt8TileRows = 4;

HALFBYTE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
HALFBYTE_INLINE Words widen(Halves halves) { return vmovl_u16(halves); }
HALFBYTE_INLINE Halves narrow(Words words) { return vmovn_u32(words); }
HALFBYTE_INLINE Floats float16_to_floats(Halves halves) { return vcvt_f32_f16(vreinterpret_f16_u16(halves)); }
HALFBYTE_INLINE Halves floats_to_float16(Floats values) { return vreinterpret_u16_f16(vcvt_f16_f32(values)); }

HALFBYTE_INLINE void store_bytes(std::int8_t* to, Ints values) {
  const int8x8_t bytes = vmovn_s16(vcombine_s16(vmovn_s32(values), vdup_n_s16(0)));
  std::memcpy(to, &bytes, kLanes);
}

HALFBYTE_INLINE Ints total(NibbleSums sums) { return sums; }

HALFBYTE_INLINE Ints dot_signed(Ints sums, Words a, Words b) {
  return vdotq_s32(sums, vreinterpretq_s8_u32(a), vreinterpretq_s8_u32(b));
}

/// sdot takes two signed operands, so this is (codes - 128) * x less -128 * x. The vectors of a row share the
/// second product.
HALFBYTE_INLINE Ints dot_bytes(Ints sums, Words codes, Words x) {
  const Words signs = Words{} + 0x80808080;
  return dot_signed(sums, codes ^ signs, x) - dot_signed(Ints{}, signs, x);
}

HALFBYTE_INLINE NibbleSums dot_nibbles(NibbleSums sums, Words codes, Words x) {
  return dot_signed(sums, codes, x);
}

HALFBYTE_INLINE Words look_up_bytes(const std::uint8_t (&table)[16], Words indices) {
  return vreinterpretq_u32_u8(vqtbl1q_u8(vld1q_u8(table), vreinterpretq_u8_u32(indices)));
}

}  // namespace
}  // namespace halfbyte::cpu
