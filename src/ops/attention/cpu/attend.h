// Attention with a running softmax, one page of the cache at a time.
//
// A page is read once for a whole tile of queries. Scores and outputs are the same small GEMM. A
// key that a query may not see has the weight 0 and changes nothing, so a query's bits do not depend on its
// tile.
#pragma once

#include "ops/attention/cpu/float_codes.h"
#include "ops/attention/cpu/integer_codes.h"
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

/// Only with AVX-512 does one instruction multiply and add four times as many bytes as floats.
using CodeGemms = std::conditional_t<kLanes == 16, IntegerCodeGemms, FloatCodeGemms>;

/// A page as floats, a page of transposed codes, and the queries, spread queries and outputs.
inline constexpr int kAttendScratchFloats =
    (kPageTokens + kPageTokens / 4 + 3 * kMaxTileQueries) * kMaxHeadSize;

/// Each step is a long chain of dependent instructions. So all queries take one step before any takes the
/// next.
struct RunningSoftmax {
  /// Sees a page of scores, of which those from `first` up to `end` count. Returns the factor by which
  /// earlier weights have shrunk.
  HALFBYTE_INLINE float raise(float* scores, int first, int end) {
    for (int t = 0; t < std::min(first, kPageTokens); ++t) scores[t] = -kInfinity;
    for (int t = std::max(end, 0); t < kPageTokens; ++t) scores[t] = -kInfinity;
    Floats highs = broadcast(largest);
    for (int t = 0; t < kPageTokens; t += kLanes) highs = larger(highs, load<Floats>(scores + t));
    const float high = largest_lane(highs);
    if (high == largest) return 1;
    const float factor = exponential(broadcast(largest - high))[0];
    largest = high;
    sum *= factor;
    return factor;
  }

  /// Turns those scores into weights.
  HALFBYTE_INLINE void weigh(float* scores) {
    const float high = largest;
    Floats sums{};
    for (int t = 0; t < kPageTokens; t += kLanes) {
      const Floats weights = exponential(load<Floats>(scores + t) - high);
      store(scores + t, weights);
      sums += weights;
    }
    sum += sums;
  }

  float largest = std::numeric_limits<float>::lowest();
  Floats sum{};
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
  add_gemm(scores, picked, turned, {count, 2 * used, tokens}, nothing);
}

/// Sets the scores of `count` queries for the page at `start`, without its offsets.
inline void score_page(const CodeGemms& gemms, const HeadPages& keys, int start, int tokens, Rows queries,
                       int count, Rows scores, float* memory, Upcoming& upcoming) {
  std::uint8_t* page = keys.page_of(start);
  const GemmSize size{count, keys.head_size, tokens};
  std::fill(scores[0], scores[count], 0.0F);
  if (!keys.quantized()) {
    const Rows staged{memory, kPageTokens};
    transpose_keys(page, keys.dtype, keys.head_size, tokens, staged, upcoming);
    return add_gemm(scores, queries, staged, size, upcoming);
  }
  const PageCodes codes{page, keys.row_bytes()};
  if (keys.bits == 4) gemms.add_scores<4>(scores, queries, codes, size, memory, upcoming);
  if (keys.bits == 8) gemms.add_scores<8>(scores, queries, codes, size, memory, upcoming);
  for (int t = 0; t < kPageTokens; t += kLanes) {
    const auto scales = load<Floats>(keys.scales(page) + t);
    for (int q = 0; q < count; ++q) store(scores[q] + t, load<Floats>(scores[q] + t) * scales);
  }
}

/// Adds the values of the page at `start` to the outputs. It uses up the weights.
inline void add_values(const CodeGemms& gemms, const HeadPages& values, int start, int tokens, Rows weights,
                       int count, Rows outputs, float* memory, Upcoming& upcoming) {
  std::uint8_t* page = values.page_of(start);
  if (!values.quantized()) {
    return add_gemm(outputs, weights, stage_values(values, page, tokens, {memory, outputs.stride}),
                    {count, tokens, values.head_size}, upcoming);
  }
  for (int t = 0; t < kPageTokens; t += kLanes) {
    const Floats scales = lane_numbers() + t < tokens ? load<Floats>(values.scales(page) + t) : Floats{};
    for (int q = 0; q < count; ++q) store(weights[q] + t, load<Floats>(weights[q] + t) * scales);
  }
  const PageCodes codes{page, values.row_bytes()};
  const GemmSize size{count, tokens, static_cast<int>(outputs.stride)};
  if (values.bits == 4) gemms.add_values<4>(outputs, weights, codes, size, memory, upcoming);
  if (values.bits == 8) gemms.add_values<8>(outputs, weights, codes, size, memory, upcoming);
}

/// `sums` has the columns of the values' operand.
inline void write_output(const AttentionCall& call, std::int64_t token, std::int64_t index, const float* sums,
                         const RunningSoftmax& softmax) {
  const int bits = call.value_pages.bits;
  const int size = call.head_size;
  const float sink =
      call.sinks ? std::exp(static_cast<const float*>(call.sinks.data)[index] - softmax.largest) : 0;
  const float factor = 1 / (sum_of_lanes(softmax.sum) + sink);
  float head[kMaxHeadSize] = {};
  for (int i = 0; i < size; ++i) {
    head[i] = factor * sums[bits <= 8 ? CodeGemms::output_column(bits, i) : i];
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
  float* page_memory = outputs[tile.count];
  alignas(kLineBytes) float score_memory[kMaxTileQueries * kPageTokens];
  const Rows scores{score_memory, kPageTokens};
  RunningSoftmax softmax[kMaxTileQueries];
  CodeGemms gemms;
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
    gemms.prepare_query(keys.bits, q, spread[q], width);
  }
  std::fill(outputs[0], outputs[tile.count], 0.0F);

  for (int start = first_seen_page(lengths[0] - 1, call.window) * kPageTokens; start < length;
       start += kPageTokens) {
    const int tokens = std::min(kPageTokens, length - start);
    const bool last = start + kPageTokens >= length;
    Upcoming upcoming = last ? Upcoming() : Upcoming(keys, start + kPageTokens);
    score_page(gemms, keys, start, tokens, spread, tile.count, scores, page_memory, upcoming);
    if (keys.quantized()) add_offsets(keys, start, tokens, queries, tile.count, scores);
    for (int q = 0; q < tile.count; ++q) {
      for (int t = 0; call.soft_cap != 0 && t < kPageTokens; t += kLanes)
        store(scores[q] + t, soft_capped(load<Floats>(scores[q] + t), call.soft_cap));
      const int first = call.window == 0 ? 0 : std::max(lengths[q] - call.window, 0) - start;
      const float factor = softmax[q].raise(scores[q], first, lengths[q] - start);
      if (factor != 1) scale_row(outputs[q], width, factor);
    }
    for (int q = 0; q < tile.count; ++q) softmax[q].weigh(scores[q]);
    if (!last) upcoming = {values, start + kPageTokens};
    add_values(gemms, values, start, tokens, scores, tile.count, outputs, page_memory, upcoming);
  }

  for (int q = 0; q < tile.count; ++q) write_output(call, token_of(q), head_of(q), outputs[q], softmax[q]);
}

}  // namespace
}  // namespace halfbyte::cpu
