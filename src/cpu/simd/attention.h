// Attention with a running softmax, one page of the cache at a time.
//
// A page's keys are transposed to float32 once for a whole tile of queries. Scores and outputs are then the
// same small matrix product, in which no sum crosses lanes. A key that a query may not see has the weight 0
// and changes nothing, so a query's bits do not depend on its tile.
#pragma once

#include "cpu/simd/vectors.h"

namespace halfbyte::cpu {
namespace {

/// The width of the small product. Heads are padded to it.
inline constexpr int kStripVectors = kLanes == 16 ? 4 : 2;
inline constexpr int kStripFloats = kStripVectors * kLanes;
static_assert(kPageTokens % kStripFloats == 0 && kMaxHeadSize % kStripFloats == 0);

HALFBYTE_INLINE std::int32_t int_at(const TensorView& tensor, std::int64_t index) {
  return static_cast<const std::int32_t*>(tensor.data)[index];
}

HALFBYTE_INLINE int position_of(const AttentionCall& call, int sequence, int token) {
  return int_at(call.lengths, sequence) - (int_at(call.token_starts, sequence + 1) - token);
}

/// The first element of a token's key or value in the cache.
HALFBYTE_INLINE std::int64_t cache_slot(const AttentionCall& call, int sequence, int kv_head, int position) {
  const std::int64_t page =
      int_at(call.page_table, sequence * call.page_table.shape[1] + position / kPageTokens);
  return ((page * call.kv_heads + kv_head) * kPageTokens + position % kPageTokens) * call.head_size;
}

inline void append_token(const AttentionCall& call, int sequence, int token) {
  const int size = call.head_size;
  const int half = size / 2;
  const int position = position_of(call, sequence, token);
  float cosines[kMaxHeadSize / 2];
  float sines[kMaxHeadSize / 2];
  for (int i = 0; i < half; ++i) {
    const float turn =
        static_cast<float>(position) * static_cast<const float*>(call.rope_frequencies.data)[i];
    cosines[i] = std::cos(turn);
    sines[i] = std::sin(turn);
  }

  alignas(kLineBytes) float head[kMaxHeadSize];
  for (std::int64_t h = 0; h < call.query_heads + 2 * call.kv_heads; ++h) {
    const std::int64_t first = token * call.qkv.shape[1] + h * size;
    const bool is_query = h < call.query_heads;
    const bool is_value = h >= call.query_heads + call.kv_heads;
    read_row(call.qkv, first, size, head, round_up(size, kLanes));
    if (!is_value) {
      const TensorView& weight = is_query ? call.query_norm_weight : call.key_norm_weight;
      if (weight) rms_norm(head, size, static_cast<const float*>(weight.data), call.norm_epsilon);
      for (int i = 0; i < half; ++i) {
        const float low = head[i];
        head[i] = low * cosines[i] - head[i + half] * sines[i];
        head[i + half] = head[i + half] * cosines[i] + low * sines[i];
      }
    }
    if (is_query) {
      write_row(call.qkv, first, size, head);
    } else {
      const auto kv_head = static_cast<int>((h - call.query_heads) % call.kv_heads);
      write_row(is_value ? call.value_pages : call.key_pages, cache_slot(call, sequence, kv_head, position),
                size, head);
    }
  }
}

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
  Upcoming(const TensorView& pages, std::int64_t first, std::int64_t count)
      : next(static_cast<const std::byte*>(pages.data) + first * size_of(pages.dtype)),
        end(next + count * size_of(pages.dtype)) {}

  HALFBYTE_INLINE void fetch(int lines) {
    if (next >= end) return;
    HALFBYTE_UNROLL
    for (int i = 0; i < lines; ++i, next += kLineBytes) __builtin_prefetch(next, 0, 2);
  }

  const std::byte* next = nullptr;
  const std::byte* end = nullptr;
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
inline void transpose_keys(const AttentionCall& call, std::int64_t first, int tokens, Rows keys,
                           Upcoming upcoming) {
  const std::int64_t size = call.head_size;
  const void* pages = call.key_pages.data;
  const DType dtype = call.key_pages.dtype;
  for (int t = 0; t < round_up(tokens, kStripFloats); t += kLanes) {
    int d = 0;
    for (; d + kLanes <= size; d += kLanes) {
      Floats square[kLanes];
      HALFBYTE_UNROLL
      for (int i = 0; i < kLanes; ++i) square[i] = load_floats(pages, dtype, first + (t + i) * size + d);
      upcoming.fetch(sizeof square / kLineBytes);
      transpose(square);
      HALFBYTE_UNROLL
      for (int i = 0; i < kLanes; ++i) store(keys[d + i] + t, square[i]);
    }
    for (; d < size; ++d) {
      for (int i = t; i < t + kLanes; ++i) keys[d][i] = load_float(pages, dtype, first + i * size + d);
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

HALFBYTE_INLINE void scale_row(float* values, int count, float factor) {
  for (int i = 0; i < count; i += kLanes) store(values + i, load<Floats>(values + i) * factor);
}

inline void attend_tile(const AttentionCall& call, const QueryTile& tile, float* scratch) {
  const int size = call.head_size;
  const int width = round_up(size, kStripFloats);
  const int ratio = call.query_heads / call.kv_heads;
  const Rows queries{scratch, width};
  const Rows outputs{queries[tile.count], width};
  float* staged = outputs[tile.count];
  alignas(kLineBytes) float score_memory[kMaxTileQueries * kPageTokens];
  const Rows scores{score_memory, kPageTokens};
  RunningSoftmax softmax[kMaxTileQueries];
  int lengths[kMaxTileQueries];
  std::int64_t destinations[kMaxTileQueries];

  int length = 0;
  for (int q = 0; q < tile.count; ++q) {
    const int token = int_at(call.token_starts, tile.sequence) + (tile.first + q) / ratio;
    const std::int64_t column = std::int64_t{tile.kv_head * ratio + (tile.first + q) % ratio} * size;
    read_row(call.qkv, token * call.qkv.shape[1] + column, size, queries[q], width);
    scale_row(queries[q], width, 1 / std::sqrt(static_cast<float>(size)));
    length = lengths[q] = position_of(call, tile.sequence, token) + 1;
    destinations[q] = token * call.out.shape[1] + column;
  }
  std::fill(outputs[0], outputs[tile.count], 0.0F);

  for (int start = 0; start < length; start += kPageTokens) {
    const int tokens = std::min(kPageTokens, length - start);
    const std::int64_t first = cache_slot(call, tile.sequence, tile.kv_head, start);
    const Rows keys{staged, kPageTokens};
    transpose_keys(call, first, tokens, keys, {call.value_pages, first, tokens * size});
    Upcoming next_keys;
    if (start + kPageTokens < length) {
      next_keys = {call.key_pages, cache_slot(call, tile.sequence, tile.kv_head, start + kPageTokens),
                   kPageTokens * size};
    }
    std::fill(scores[0], scores[tile.count], 0.0F);
    add_product(scores, queries, keys, tile.count, size, tokens, next_keys);
    for (int q = 0; q < tile.count; ++q) {
      scale_row(outputs[q], width, softmax[q].add(scores[q], lengths[q] - start));
    }

    Rows values{staged, width};
    if (call.value_pages.dtype == DType::float32 && size == width) {
      values.data = static_cast<float*>(call.value_pages.data) + first;
    } else {
      for (std::int64_t t = 0; t < tokens; ++t) {
        read_row(call.value_pages, first + t * size, size, values[t], width);
      }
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
