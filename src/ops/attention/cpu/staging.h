// Turns one unquantized page into the float32 operand of a small GEMM, in the L1 cache.
#pragma once

#include "ops/attention/cpu/small_gemm.h"

namespace halfbyte::cpu {
namespace {

/// Writes keys [head_size, kPageTokens]. Slots past `tokens` come along; their scores must be masked.
HALFBYTE_INLINE void transpose_keys(const void* page, DType dtype, std::int64_t size, int tokens, Rows keys,
                                    Upcoming& upcoming) {
  for (int t = 0; t < round_up(tokens, kChunkFloats); t += kLanes) {
    int d = 0;
    for (; d + kLanes <= size; d += kLanes) {
      Floats square[kLanes];
      HALFBYTE_UNROLL
      for (int i = 0; i < kLanes; ++i) square[i] = load_floats(page, dtype, (t + i) * size + d);
      upcoming.fetch(sizeof square / kLineBytes / 2);
      transpose(square);
      HALFBYTE_UNROLL
      for (int i = 0; i < kLanes; ++i) store(keys[d + i] + t, square[i]);
    }
    for (; d < size; ++d) {
      for (int i = t; i < t + kLanes; ++i) keys[d][i] = load_float(page, dtype, i * size + d);
    }
  }
}

/// Returns values [tokens, head_size], in `memory` unless the page is that already.
inline Rows stage_values(const HeadPages& pages, std::uint8_t* page, int tokens, Rows memory) {
  const std::int64_t size = pages.head_size;
  if (pages.bits == 32 && size % kChunkFloats == 0) return {reinterpret_cast<float*>(page), size};
  for (int t = 0; t < tokens; ++t) read_row(page, pages.dtype, t * size, size, memory[t], memory.stride);
  return memory;
}

}  // namespace
}  // namespace halfbyte::cpu
