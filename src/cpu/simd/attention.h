// Attention with a running softmax, one page of the cache at a time.
//
// A page's keys are transposed to float32 once for a whole tile of queries. Scores and outputs are then the
// same small matrix product, in which no sum crosses lanes. A key that a query may not see has the weight 0
// and changes nothing, so a query's bits do not depend on its tile.
#pragma once

#include "cpu/simd/heads.h"

namespace halfbyte::cpu {
namespace {

/// The width of the small product. Heads are padded to it.
inline constexpr int kStripVectors = kLanes == 16 ? 4 : 2;
inline constexpr int kStripFloats = kStripVectors * kLanes;
static_assert(kPageTokens % kStripFloats == 0 && kMaxHeadSize % kStripFloats == 0);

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

/// c[rows, width] += a[rows, depth] * b[depth, width]. `width` is rounded up to whole strips.
template <int kRows = kFloatTileRows>
void add_product(Rows c, Rows a, Rows b, int rows, int depth, int width, Upcoming& shared) {
  Upcoming upcoming = shared;  // A copy can live in registers.
  for (; rows >= kRows; rows -= kRows, a.data = a[kRows], c.data = c[kRows]) {
    for (std::int64_t j = 0; j < width; j += kStripFloats) {
      Floats sums[kRows][kStripVectors] = {};
      for (int k = 0; k < depth; ++k) {
        upcoming.fetch(ceil_div(kStripFloats, 32));
        HALFBYTE_UNROLL
        for (int i = 0; i < kRows * kStripVectors; ++i) {
          const int r = i / kStripVectors;
          const std::int64_t v = i % kStripVectors;
          sums[r][v] = multiply_add(broadcast(a[r][k]), load<Floats>(b[k] + j + v * kLanes), sums[r][v]);
        }
      }
      HALFBYTE_UNROLL
      for (int i = 0; i < kRows * kStripVectors; ++i) {
        const int r = i / kStripVectors;
        const std::int64_t v = i % kStripVectors;
        store(c[r] + j + v * kLanes, load<Floats>(c[r] + j + v * kLanes) + sums[r][v]);
      }
    }
  }
  shared = upcoming;
  if constexpr (kRows > 1) add_product<kRows - 1>(c, a, b, rows, depth, width, shared);
}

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

/// Writes keys [head_size, kPageTokens]. Slots past a sequence's end come along; their scores are masked.
inline void transpose_keys(const void* pages, DType dtype, std::int64_t size, int tokens, Rows keys,
                           Upcoming upcoming) {
  for (int t = 0; t < round_up(tokens, kStripFloats); t += kLanes) {
    int d = 0;
    for (; d + kLanes <= size; d += kLanes) {
      Floats square[kLanes];
      HALFBYTE_UNROLL
      for (int i = 0; i < kLanes; ++i) square[i] = load_floats(pages, dtype, (t + i) * size + d);
      upcoming.fetch(sizeof square / kLineBytes);
      transpose(square);
      HALFBYTE_UNROLL
      for (int i = 0; i < kLanes; ++i) store(keys[d + i] + t, square[i]);
    }
    for (; d < size; ++d) {
      for (int i = t; i < t + kLanes; ++i) keys[d][i] = load_float(pages, dtype, i * size + d);
    }
  }
}

struct RunningSoftmax {
  /// Turns a page of scores, of which the first `visible` count, into weights. Returns the factor by which
  /// earlier weights have shrunk.
  HALFBYTE_INLINE float add(float* scores, int visible) {
    for (int t = std::max(visible, 0); t < kPageTokens; ++t) scores[t] = -kInfinity;
    Floats highs = broadcast(largest);
    for (int t = 0; t < kPageTokens; t += kLanes) highs = larger(highs, load<Floats>(scores + t));
    const float high = largest_lane(highs);
    Floats sums{};
    for (int t = 0; t < kPageTokens; t += kLanes) {
      const Floats weights = exponential(load<Floats>(scores + t) - high);
      store(scores + t, weights);
      sums += weights;
    }
    const float factor = exponential(broadcast(largest - high))[0];
    largest = high;
    sum = sum * factor + sum_of_lanes(sums);
    return factor;
  }

  float largest = std::numeric_limits<float>::lowest();
  float sum = 0;
};

HALFBYTE_INLINE float code_at(const std::uint8_t* row, int bits, int i) {
  return static_cast<float>(bits == 8 ? row[i] - 128 : ((row[i / 2] >> (i % 2 * 4)) & 15) - 8);
}

/// Adds what the page's offsets, turned to each position, contribute to the scores.
inline void add_offsets(const KeyOffset* offsets, int size, int start, Rows queries, int count, Rows scores) {
  for (int i = 0; i < used_offsets(offsets, size); ++i) {
    const auto [pair, frequency, low, high] = offsets[i];
    for (int t = 0; t < kPageTokens; t += kLanes) {
      const auto [cosine, sine] = turn_by(as_floats(lane_numbers() + (start + t)) * frequency);
      const Floats lows = low * cosine - high * sine;
      const Floats highs = high * cosine + low * sine;
      for (int q = 0; q < count; ++q) {
        const Floats sum = multiply_add(broadcast(queries[q][pair]), lows, load<Floats>(scores[q] + t));
        store(scores[q] + t, multiply_add(broadcast(queries[q][pair + size / 2]), highs, sum));
      }
    }
  }
}

inline void attend_tile(const AttentionCall& call, const QueryTile& tile, float* scratch) {
  const int size = call.head_size;
  const int width = round_up(size, kStripFloats);
  const int ratio = call.query_heads / call.kv_heads;
  const Rows queries{scratch, width};
  const HeadPages key_pages(call, true, tile.sequence, tile.kv_head);
  const HeadPages value_pages(call, false, tile.sequence, tile.kv_head);
  const Rows spread{queries[tile.count], width};
  const Rows outputs{spread[tile.count], width};
  Rotation rotation(call);
  float* staged = outputs[tile.count];
  alignas(kLineBytes) float score_memory[kMaxTileQueries * kPageTokens];
  const Rows scores{score_memory, kPageTokens};
  RunningSoftmax softmax[kMaxTileQueries];
  int lengths[kMaxTileQueries];
  std::int64_t destinations[kMaxTileQueries];

  int length = 0;
  for (int q = 0; q < tile.count; ++q) {
    const int token = int_at(call.token_starts, tile.sequence) + (tile.first + q) / ratio;
    const std::int64_t head = tile.kv_head * ratio + (tile.first + q) % ratio;
    length = lengths[q] = position_of(call, tile.sequence, token) + 1;
    read_head(call, call.queries, token, head, call.query_norm_weight, queries[q], width);
    rotation.apply(queries[q], length - 1);
    scale_row(queries[q], width, 1 / std::sqrt(static_cast<float>(size)));
    std::copy_n(queries[q], width, spread[q]);
    if (key_pages.quantized()) hadamard(spread[q], size);
    destinations[q] = token * call.out.shape[1] + head * size;
  }
  std::fill(outputs[0], outputs[tile.count], 0.0F);

  for (int start = 0; start < length; start += kPageTokens) {
    const int tokens = std::min(kPageTokens, length - start);
    std::uint8_t* page = key_pages.page_of(start);
    const Rows keys{staged, kPageTokens};
    if (key_pages.quantized()) {
      for (std::int64_t t = 0; t < kPageTokens; ++t) {
        for (int d = 0; d < size; ++d) {
          keys[d][t] =
              code_at(page + t * key_pages.row_bytes(), key_pages.bits, d) * key_pages.scales(page)[t];
        }
      }
    } else {
      transpose_keys(page, key_pages.dtype, size, tokens, keys, {value_pages, start});
    }
    Upcoming next_keys;
    if (start + kPageTokens < length) next_keys = {key_pages, start + kPageTokens};
    std::fill(scores[0], scores[tile.count], 0.0F);
    add_product(scores, spread, keys, tile.count, size, tokens, next_keys);
    if (key_pages.quantized()) add_offsets(key_pages.offsets(page), size, start, queries, tile.count, scores);
    for (int q = 0; q < tile.count; ++q) {
      scale_row(outputs[q], width, softmax[q].add(scores[q], lengths[q] - start));
    }

    Rows values{staged, width};
    page = value_pages.page_of(start);
    if (value_pages.quantized()) {
      for (std::int64_t t = 0; t < tokens; ++t) {
        for (int d = 0; d < size; ++d) {
          values[t][d] =
              code_at(page + t * value_pages.row_bytes(), value_pages.bits, d) * value_pages.scales(page)[t];
        }
      }
    } else if (value_pages.dtype == DType::float32 && size == width) {
      values.data = reinterpret_cast<float*>(page);
    } else {
      for (std::int64_t t = 0; t < tokens; ++t)
        read_row(page, value_pages.dtype, t * size, size, values[t], width);
    }
    add_product(outputs, scores, values, tile.count, tokens, width, next_keys);
  }

  for (int q = 0; q < tile.count; ++q) {
    scale_row(outputs[q], width, 1 / softmax[q].sum);
    write_row(call.out, destinations[q], size, outputs[q]);
  }
}

}  // namespace
}  // namespace halfbyte::cpu
