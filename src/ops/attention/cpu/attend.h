// Attention with a running softmax, one page of the cache at a time.
//
// A page is staged in float32 once for a whole tile of queries. Scores and outputs are then the
// same small matrix product, in which no sum crosses lanes. A key that a query may not see has the weight 0
// and changes nothing, so a query's bits do not depend on its tile.
#pragma once

#include "ops/attention/cpu/staging.h"

namespace halfbyte::cpu {
namespace {

/// Consecutive queries of one sequence that share a KV head, counted by token and then by query head.
struct QueryTile {
  int sequence;
  int kv_head;
  int first;
  int count;
};

inline constexpr int kAttendScratchFloats = (kPageTokens + 3 * kMaxTileQueries) * kMaxHeadSize;

/// c[rows, width] += a[rows, depth] * b[depth, width]. `width` is rounded up to whole chunks.
template <int kRows = kFloatTileRows>
void add_product(Rows c, Rows a, Rows b, int rows, int depth, int width, Upcoming& shared) {
  Upcoming upcoming = shared;  // A copy can live in registers.
  for (; rows >= kRows; rows -= kRows, a.data = a[kRows], c.data = c[kRows]) {
    for (std::int64_t j = 0; j < width; j += kChunkFloats) {
      Floats sums[kRows][kChunkVectors] = {};
      for (int k = 0; k < depth; ++k) {
        upcoming.fetch(ceil_div(kChunkFloats, 32));
        HALFBYTE_UNROLL
        for (int i = 0; i < kRows * kChunkVectors; ++i) {
          const int r = i / kChunkVectors;
          const std::int64_t v = i % kChunkVectors;
          sums[r][v] = multiply_add(broadcast(a[r][k]), load<Floats>(b[k] + j + v * kLanes), sums[r][v]);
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
  if constexpr (kRows > 1) add_product<kRows - 1>(c, a, b, rows, depth, width, shared);
}

struct RunningSoftmax {
  /// Turns a page of scores, of which those from `first` up to `end` count, into weights. Returns the factor
  /// by which earlier weights have shrunk.
  HALFBYTE_INLINE float add(float* scores, int first, int end) {
    for (int t = 0; t < std::min(first, kPageTokens); ++t) scores[t] = -kInfinity;
    for (int t = std::max(end, 0); t < kPageTokens; ++t) scores[t] = -kInfinity;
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

/// The page's offsets, turned to each position, are up to 16 more channels of its keys.
inline void add_offsets(const HeadPages& keys, int start, int tokens, Rows queries, int count, Rows scores) {
  const KeyOffset* offsets = keys.offsets(keys.page_of(start));
  const int used = used_offsets(offsets, keys.head_size);
  if (used == 0) return;
  alignas(kLineBytes) float turned_memory[2 * kKeyOffsets * kPageTokens];
  float picked_memory[kMaxTileQueries * 2 * kKeyOffsets];
  const Rows turned{turned_memory, kPageTokens};
  const Rows picked{picked_memory, std::int64_t{2} * kKeyOffsets};
  for (int i = 0; i < used; ++i) {
    const auto [pair, frequency, low, high] = offsets[i];
    for (int t = 0; t < kPageTokens; t += kLanes) {
      const auto [cosine, sine] = sine_cosine(as_floats(lane_numbers() + (start + t)) * frequency);
      store(turned[i] + t, low * cosine - high * sine);
      store(turned[used + i] + t, high * cosine + low * sine);
    }
    for (int q = 0; q < count; ++q) {
      picked[q][i] = queries[q][pair];
      picked[q][used + i] = queries[q][pair + keys.head_size / 2];
    }
  }
  Upcoming nothing;
  add_product(scores, picked, turned, count, 2 * used, tokens, nothing);
}

/// `sums` has the columns of the staged values.
inline void write_output(const AttentionCall& call, std::int64_t token, std::int64_t index, const float* sums,
                         const RunningSoftmax& softmax) {
  const int bits = call.value_pages.bits;
  const int size = call.head_size;
  const float sink =
      call.sinks ? std::exp(static_cast<const float*>(call.sinks.data)[index] - softmax.largest) : 0;
  const float factor = 1 / (softmax.sum + sink);
  float head[kMaxHeadSize] = {};
  for (int i = 0; i < size; ++i) {
    head[i] = factor * sums[bits == 4 ? staged_column<4>(i) : bits == 8 ? staged_column<8>(i) : i];
  }
  const std::int64_t gates = token * call.queries.strides[0] + (2 * index + 1) * size;
  for (int i = 0; call.gated && i < size; i += kLanes)
    store(head + i, load<Floats>(head + i) * sigmoid(load_some(call.queries, gates + i, size - i)));
  write_row(call.out, token * call.out.shape[1] + index * size, size, head);
}

inline void attend_tile(const AttentionCall& call, const QueryTile& tile, float* scratch) {
  const int size = call.head_size;
  const int width = round_up(size, kHeadMultiple);
  const int ratio = call.query_heads / call.kv_heads;
  const HeadPages keys(call, true, tile.sequence, tile.kv_head);
  const HeadPages values(call, false, tile.sequence, tile.kv_head);
  const Rows queries{scratch, width};
  // What meets the codes has the Hadamard matrix, and what meets the offsets does not.
  const Rows spread = keys.quantized() ? Rows{queries[tile.count], width} : queries;
  const Rows outputs{spread[tile.count], width};
  const Rows staged{outputs[tile.count], width};
  alignas(kLineBytes) float score_memory[kMaxTileQueries * kPageTokens];
  const Rows scores{score_memory, kPageTokens};
  RunningSoftmax softmax[kMaxTileQueries];
  int lengths[kMaxTileQueries] = {};
  const auto token_of = [&](int q) {
    return int_at(call.token_starts, tile.sequence) + (tile.first + q) / ratio;
  };
  const auto head_of = [&](int q) { return std::int64_t{tile.kv_head} * ratio + (tile.first + q) % ratio; };

  Rotation rotation(call, tile.sequence);
  int length = 0;
  for (int q = 0; q < tile.count; ++q) {
    length = lengths[q] = position_of(call, tile.sequence, token_of(q)) + 1;
    read_head(call, call.queries, token_of(q), head_of(q) * call.query_stride(), call.query_norm_weight,
              queries[q], width);
    rotation.apply(queries[q], length - 1, call.turned_factor);
    scale_row(queries[q], width, static_cast<float>(call.score_scale()));
    if (!keys.quantized()) continue;
    std::copy_n(queries[q], width, spread[q]);
    hadamard(spread[q], size);
  }
  std::fill(outputs[0], outputs[tile.count], 0.0F);

  for (int start = first_seen_page(lengths[0] - 1, call.window) * kPageTokens; start < length;
       start += kPageTokens) {
    const int tokens = std::min(kPageTokens, length - start);
    const Rows page_keys = stage_keys(keys, start, tokens, staged.data, {values, start});
    Upcoming next_keys;
    if (start + kPageTokens < length) next_keys = {keys, start + kPageTokens};
    std::fill(scores[0], scores[tile.count], 0.0F);
    add_product(scores, spread, page_keys, tile.count, size, tokens, next_keys);
    if (keys.quantized()) add_offsets(keys, start, tokens, queries, tile.count, scores);
    for (int q = 0; q < tile.count; ++q) {
      for (int t = 0; call.soft_cap != 0 && t < kPageTokens; t += kLanes)
        store(scores[q] + t, soft_capped(load<Floats>(scores[q] + t), call.soft_cap));
      const int first = call.window == 0 ? 0 : std::max(lengths[q] - call.window, 0) - start;
      scale_row(outputs[q], width, softmax[q].add(scores[q], first, lengths[q] - start));
    }
    add_product(outputs, scores, stage_values(values, start, tokens, staged), tile.count, tokens,
                values.quantized() ? width : size, next_keys);
  }

  for (int q = 0; q < tile.count; ++q) write_output(call, token_of(q), head_of(q), outputs[q], softmax[q]);
}

}  // namespace
}  // namespace halfbyte::cpu
