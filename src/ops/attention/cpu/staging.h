// Turns one page of the cache into the float32 operand of a small product, in the L1 cache.
#pragma once

#include "ops/attention/cpu/heads.h"

namespace halfbyte::cpu {
namespace {

inline constexpr int kMaxTileQueries = 48;

/// The width of the small product.
inline constexpr int kChunkVectors = kLanes == 16 ? 4 : 2;
inline constexpr int kChunkFloats = kChunkVectors * kLanes;

/// Heads are padded to whole chunks, and to whole loads of 4-bit codes.
inline constexpr int kHeadMultiple = 4 * kLanes;
static_assert(kPageTokens % kChunkFloats == 0 && kMaxHeadSize % kHeadMultiple == 0);

/// A float32 matrix in scratch memory or in the cache.
struct Rows {
  float* operator[](std::int64_t row) const { return data + row * stride; }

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

HALFBYTE_INLINE void transpose_keys(const void* page, DType dtype, std::int64_t size, int tokens, Rows keys,
                                    Upcoming& upcoming) {
  for (int t = 0; t < round_up(tokens, kChunkFloats); t += kLanes) {
    int d = 0;
    for (; d + kLanes <= size; d += kLanes) {
      Floats square[kLanes];
      HALFBYTE_UNROLL
      for (int i = 0; i < kLanes; ++i) square[i] = load_floats(page, dtype, (t + i) * size + d);
      upcoming.fetch(sizeof square / kLineBytes);
      transpose(square);
      HALFBYTE_UNROLL
      for (int i = 0; i < kLanes; ++i) store(keys[d + i] + t, square[i]);
    }
    for (; d < size; ++d) {
      for (int i = t; i < t + kLanes; ++i) keys[d][i] = load_float(page, dtype, i * size + d);
    }
  }
}

/// Field `index` of each lane, less 2^(kBits-1).
template <int kBits>
HALFBYTE_INLINE Floats code_field(Words words, int index) {
  const Words twos_complement = words ^ (kBits == 8 ? 0x80808080U : 0x88888888U);
  return as_floats(Ints(twos_complement << (32 - kBits * (index + 1))) >> (32 - kBits));
}

// In the next two, a load may run past its row, and past the last row into the scales.

/// Codes are transposed while they are still packed, so one shuffle moves 4 or 8 channels.
template <int kBits>
HALFBYTE_INLINE void unpack_keys(const HeadPages& pages, std::uint8_t* page, int tokens, Rows keys,
                                 Upcoming& upcoming) {
  constexpr int kFields = 32 / kBits;
  const std::int64_t row_bytes = pages.row_bytes();
  const int words = ceil_div(pages.head_size, kFields);
  for (int t = 0; t < round_up(tokens, kChunkFloats); t += kLanes) {
    const auto scales = load<Floats>(pages.scales(page) + t);
    for (std::int64_t first = 0; first < words; first += kLanes) {
      Floats square[kLanes];
      HALFBYTE_UNROLL
      for (int i = 0; i < kLanes; ++i) square[i] = load<Floats>(page + (t + i) * row_bytes + 4 * first);
      transpose(square);
      for (int i = 0; i < std::min<std::int64_t>(kLanes, words - first); ++i) {
        upcoming.fetch(1);
        HALFBYTE_UNROLL
        for (int field = 0; field < kFields; ++field) {
          store(keys[(first + i) * kFields + field] + t, code_field<kBits>(Words(square[i]), field) * scales);
        }
      }
    }
  }
}

/// Lanes take 16 bits of codes each, which leaves the channels in the order of `staged_column`.
template <int kBits>
void unpack_values(const HeadPages& pages, std::uint8_t* page, int tokens, Rows values) {
  constexpr int kFields = 16 / kBits;
  const std::int64_t row_bytes = pages.row_bytes();
  const float* scales = pages.scales(page);
  for (std::int64_t first = 0; first < values.stride; first += std::int64_t{kFields} * kLanes) {
    for (int t = 0; t < tokens; ++t) {
      const Words words = widen(load<Halves>(page + t * row_bytes + first * kBits / 8));
      const Floats scale = broadcast(scales[t]);
      HALFBYTE_UNROLL
      for (std::int64_t field = 0; field < kFields; ++field) {
        store(values[t] + first + field * kLanes, code_field<kBits>(words, field) * scale);
      }
    }
  }
}

/// Returns keys [head_size, kPageTokens]. Slots past `tokens` come along; their scores must be masked.
inline Rows stage_keys(const HeadPages& pages, int start, int tokens, float* memory, Upcoming upcoming) {
  const Rows keys{memory, kPageTokens};
  std::uint8_t* page = pages.page_of(start);
  if (pages.bits == 4) {
    unpack_keys<4>(pages, page, tokens, keys, upcoming);
  } else if (pages.bits == 8) {
    unpack_keys<8>(pages, page, tokens, keys, upcoming);
  } else {
    transpose_keys(page, pages.dtype, pages.head_size, tokens, keys, upcoming);
  }
  return keys;
}

/// Returns values [tokens, head_size], in `memory` unless the page is that already.
inline Rows stage_values(const HeadPages& pages, int start, int tokens, Rows memory) {
  const std::int64_t size = pages.head_size;
  std::uint8_t* page = pages.page_of(start);
  if (pages.bits == 32 && size % kChunkFloats == 0) return {reinterpret_cast<float*>(page), size};
  if (pages.bits == 4) {
    unpack_values<4>(pages, page, tokens, memory);
  } else if (pages.bits == 8) {
    unpack_values<8>(pages, page, tokens, memory);
  } else {
    for (int t = 0; t < tokens; ++t) read_row(page, pages.dtype, t * size, size, memory[t], memory.stride);
  }
  return memory;
}

/// Where `stage_values` puts a channel.
template <int kBits>
constexpr int staged_column(int channel) {
  constexpr int kFields = 16 / kBits;
  const int within = channel % (kFields * kLanes);
  return channel - within + within % kFields * kLanes + within / kFields;
}

}  // namespace
}  // namespace halfbyte::cpu
