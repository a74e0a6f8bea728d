// The vector layer for AVX-512 with VNNI. portable.h says what each name means.
#pragma once

#include <immintrin.h>

#include "device/cpu/prelude.h"

HALFBYTE_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
#define HALFBYTE_END_SIMD HALFBYTE_END_TARGET

namespace halfbyte::cpu {
namespace {

constexpr int kLanes = 16;
using Floats = float __attribute__((vector_size(64)));
using Ints = std::int32_t __attribute__((vector_size(64)));
using Words = std::uint32_t __attribute__((vector_size(64)));
using NibbleSums = Ints;
using Halves = std::uint16_t __attribute__((vector_size(32)));

constexpr int kTileVectors = 2;
constexpr int kFloatTileRows = 6;
constexpr int kInt8TileRows = 6;

/// GCC 12 warns about the undefined operand inside the unmasked conversions. A full mask costs nothing.
constexpr __mmask16 kAll = 0xFFFF;

HALFBYTE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
HALFBYTE_INLINE Words widen(Halves halves) {
  return Words(_mm512_maskz_cvtepu16_epi32(kAll, __m256i(halves)));
}
HALFBYTE_INLINE Halves narrow(Words words) {
  return Halves(_mm512_maskz_cvtepi32_epi16(kAll, __m512i(words)));
}
HALFBYTE_INLINE Floats float16_to_floats(Halves halves) {
  return _mm512_maskz_cvtph_ps(kAll, __m256i(halves));
}

HALFBYTE_INLINE Halves floats_to_float16(Floats values) {
  return Halves(_mm512_maskz_cvtps_ph(kAll, values, _MM_FROUND_TO_NEAREST_INT));
}

HALFBYTE_INLINE void store_bytes(std::int8_t* to, Ints values) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm512_maskz_cvtepi32_epi8(kAll, __m512i(values)));
}

HALFBYTE_INLINE Ints total(NibbleSums sums) { return sums; }

HALFBYTE_INLINE Ints dot_bytes(Ints sums, Words codes, Words x) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(codes), __m512i(x)));
}

HALFBYTE_INLINE NibbleSums dot_nibbles(NibbleSums sums, Words codes, Words x) {
  return dot_bytes(sums, codes, x);
}

HALFBYTE_INLINE Words look_up_bytes(const std::uint8_t (&table)[16], Words indices) {
  const __m128i entries = _mm_loadu_si128(reinterpret_cast<const __m128i*>(table));
  return Words(_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(kAll, entries), __m512i(indices)));
}

}  // namespace
}  // namespace halfbyte::cpu
