// The vector layer for AVX2 with FMA and F16C. portable.h says what each name means.
#pragma once

#include <immintrin.h>

#include "device/cpu/prelude.h"

HALFBYTE_BEGIN_TARGET("avx2,fma,f16c")
#define HALFBYTE_END_SIMD HALFBYTE_END_TARGET

namespace halfbyte::cpu {
namespace {

constexpr int kLanes = 8;
using Floats = float __attribute__((vector_size(32)));
using Ints = std::int32_t __attribute__((vector_size(32)));
using Words = std::uint32_t __attribute__((vector_size(32)));
using NibbleSums = std::int16_t __attribute__((vector_size(32)));
using Halves = std::uint16_t __attribute__((vector_size(16)));

constexpr int kTileVectors = 2;
constexpr int kFloatTileRows = 5;
constexpr int kInt8TileRows = 4;

HALFBYTE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
HALFBYTE_INLINE Words widen(Halves halves) { return Words(_mm256_cvtepu16_epi32(__m128i(halves))); }
HALFBYTE_INLINE Halves narrow(Words words) { return __builtin_convertvector(words, Halves); }
HALFBYTE_INLINE Floats float16_to_floats(Halves halves) { return _mm256_cvtph_ps(__m128i(halves)); }

HALFBYTE_INLINE Halves floats_to_float16(Floats values) {
  return Halves(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

HALFBYTE_INLINE void store_bytes(std::int8_t* to, Ints values) {
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128(__m256i(values)), _mm256_extracti128_si256(__m256i(values), 1));
  _mm_storel_epi64(reinterpret_cast<__m128i*>(to), _mm_packs_epi16(shorts, shorts));
}

HALFBYTE_INLINE Ints total(NibbleSums sums) {
  return Ints(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1)));
}

/// vpmaddubsw would saturate, so the bytes are multiplied as 16-bit numbers.
HALFBYTE_INLINE Ints dot_bytes(Ints sums, Words codes, Words x) {
  const __m256i even_x = _mm256_srai_epi16(_mm256_slli_epi16(__m256i(x), 8), 8);
  const __m256i odd_x = _mm256_srai_epi16(__m256i(x), 8);
  return sums + Ints(_mm256_madd_epi16(__m256i(codes & 0x00FF00FF), even_x)) +
         Ints(_mm256_madd_epi16(_mm256_srli_epi16(__m256i(codes), 8), odd_x));
}

/// The empty statement hides the sum from the compiler, which would otherwise reorder a block's additions,
/// keep many products at once, and run out of registers.
HALFBYTE_INLINE NibbleSums dot_nibbles(NibbleSums sums, Words codes, Words x) {
  sums += NibbleSums(_mm256_maddubs_epi16(__m256i(codes), __m256i(x)));
  asm("" : "+x"(sums));
  return sums;
}

HALFBYTE_INLINE Words look_up_bytes(const std::uint8_t (&table)[16], Words indices) {
  const __m128i entries = _mm_loadu_si128(reinterpret_cast<const __m128i*>(table));
  return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(entries), __m256i(indices)));
}

}  // namespace
}  // namespace halfbyte::cpu
