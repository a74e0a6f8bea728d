// The small GEMM of a tile of queries with one page, in which no sum crosses lanes.
#pragma once

#include "ops/attention/cpu/heads.h"

namespace halfbyte::cpu {
namespace {

inline constexpr int kMaxTileQueries = 48;

/// The width of the small GEMM.
inline constexpr int kChunkVectors = kLanes == 16 ? 4 : 2;
inline constexpr int kChunkFloats = kChunkVectors * kLanes;

/// Heads are padded to whole chunks, and to whole loads of 4-bit codes.
inline constexpr int kHeadMultiple = 4 * kLanes;
static_assert(kPageTokens % kChunkFloats == 0 && kMaxHeadSize % kHeadMultiple == 0);

/// A float32 matrix in scratch memory or in the cache.
struct Rows {
  float* operator[](std::int64_t row) const { return data + row * stride; }

  static constexpr int kStepRows = 1;
  static constexpr int kStepLines = ceil_div(kChunkFloats, 16);
  HALFBYTE_INLINE Floats at(std::int64_t step, int /*row*/, std::int64_t chunk, int vector) const {
    return load<Floats>((*this)[step] + chunk + std::int64_t{vector} * kLanes);
  }

  float* data;
  std::int64_t stride;
};

/// A page of the cache that is needed next. Pages are too short for the processor's own prefetching, and
/// asking for one all at once would stall, so the loops that work on the present page ask line by line.
struct Upcoming {
  Upcoming() = default;
  Upcoming(const HeadPages& pages, int position) : next(pages.page_of(position)), end(next + pages.bytes()) {}

  HALFBYTE_INLINE void fetch(int lines) {
    if (next >= end) return;
    HALFBYTE_UNROLL
    for (int i = 0; i < lines; ++i, next += kLineBytes) __builtin_prefetch(next, 0, 2);
  }

  const std::uint8_t* next = nullptr;
  const std::uint8_t* end = nullptr;
};

/// Each round moves one bit of the lane number into the vector number.
HALFBYTE_INLINE void transpose(Floats (&square)[kLanes]) {
  HALFBYTE_UNROLL
  for (int round = 1; round < kLanes; round *= 2) {
    Floats next[kLanes];
    HALFBYTE_UNROLL
    for (std::int64_t i = 0; i < kLanes / 2; ++i) {
      next[i] = shuffle<alternate_lane<0>>(square[2 * i], square[2 * i + 1]);
      next[i + kLanes / 2] = shuffle<alternate_lane<1>>(square[2 * i], square[2 * i + 1]);
    }
    HALFBYTE_UNROLL
    for (int i = 0; i < kLanes; ++i) square[i] = next[i];
  }
}

/// The codes of a quantized page. A load may run past its row, and past the last row into the scales.
struct PageCodes {
  const std::uint8_t* codes;
  std::int64_t row_bytes;
};

/// Calls `take(word, token, words)` with each word of a row of keys, for a vector of tokens from `token` on.
/// The codes are still packed, so one shuffle moves 4 or 8 channels. Slots past `tokens` come along; their
/// scores must be masked.
template <class Take>
HALFBYTE_INLINE void transpose_key_codes(const PageCodes& keys, int tokens, Upcoming& upcoming, Take take) {
  const auto [codes, row_bytes] = keys;
  for (int t = 0; t < round_up(tokens, kChunkFloats); t += kLanes) {
    for (std::int64_t first = 0; 4 * first < row_bytes; first += kLanes) {
      Floats square[kLanes];
      HALFBYTE_UNROLL
      for (int i = 0; i < kLanes; ++i) square[i] = load<Floats>(codes + (t + i) * row_bytes + 4 * first);
      upcoming.fetch(ceil_div(kLanes, 4));
      transpose(square);
      HALFBYTE_UNROLL
      for (int i = 0; i < kLanes; ++i) take(first + i, t, Words(square[i]));
    }
  }
}

struct GemmSize {
  int rows;
  int depth;
  int width;
};

/// c[rows, width] += a[rows, depth] * b[depth, width]. The width is rounded up to whole chunks, and the depth
/// to whole steps of `Operand::kStepRows` rows. `b.at` gives a vector of one row of a step, from the chunk
/// that starts at a column.
template <int kRows = kFloatTileRows, class Operand>
void add_gemm(Rows c, Rows a, Operand b, GemmSize size, Upcoming& shared) {
  Upcoming upcoming = shared;  // A copy can live in registers.
  for (; size.rows >= kRows; size.rows -= kRows, a.data = a[kRows], c.data = c[kRows]) {
    for (std::int64_t j = 0; j < size.width; j += kChunkFloats) {
      Floats sums[kRows][kChunkVectors] = {};
      for (std::int64_t step = 0; step * Operand::kStepRows < size.depth; ++step) {
        upcoming.fetch(Operand::kStepLines);
        HALFBYTE_UNROLL
        for (int row = 0; row < Operand::kStepRows; ++row) {
          const std::int64_t k = step * Operand::kStepRows + row;
          HALFBYTE_UNROLL
          for (int i = 0; i < kRows * kChunkVectors; ++i) {
            const int r = i / kChunkVectors;
            const int v = i % kChunkVectors;
            sums[r][v] = multiply_add(broadcast(a[r][k]), b.at(step, row, j, v), sums[r][v]);
          }
        }
      }
      HALFBYTE_UNROLL
      for (int i = 0; i < kRows * kChunkVectors; ++i) {
        const int r = i / kChunkVectors;
        const std::int64_t v = i % kChunkVectors;
        store(c[r] + j + v * kLanes, load<Floats>(c[r] + j + v * kLanes) + sums[r][v]);
      }
    }
  }
  shared = upcoming;
  if constexpr (kRows > 1) {
    if (size.rows > 0) add_gemm<kRows - 1>(c, a, b, size, shared);
  }
}

}  // namespace
}  // namespace halfbyte::cpu
