// Writes new keys and values to their pages, as ops/attention/kv_page.h defines them.
#pragma once

#include "ops/attention/cpu/heads.h"

namespace halfbyte::cpu {
namespace {

/// One KV head of consecutive new tokens that share a page. `first` is a row of the call.
struct TokenRun {
  int sequence;
  int kv_head;
  int first;
  int count;
};

inline void choose_offsets(const AttentionCall& call, const Rotation& rotation, const float* key,
                           KeyOffset* offsets) {
  const int half = call.head_size / 2;
  float sizes[kMaxHeadSize / 2] = {};
  float sorted[kMaxHeadSize / 2];
  for (int i = 0; i < half; ++i) {
    sorted[i] = sizes[i] = std::max(0.0F, key[i] * key[i] + key[i + half] * key[i + half]);  // Never NaN.
  }
  std::nth_element(sorted, sorted + half / 2, sorted + half);
  const float threshold = kOutlierRatio * sorted[half / 2];
  for (int i = 0; i < kKeyOffsets; ++i) {
    const auto pair = static_cast<int>(std::max_element(sizes, sizes + half) - sizes);
    offsets[i] = {};
    if (sizes[pair] <= threshold) continue;
    offsets[i] = {pair, rotation.frequency(pair), key[pair], key[pair + half]};
    sizes[pair] = 0;
  }
}

/// Returns the scale. `head` is padded with zeros to whole vectors.
inline float quantize_row(const float* head, int size, int bits, std::uint8_t* row) {
  Floats highs{};
  Floats depths{};
  Floats zeros{};  // NaN if an element is not finite.
  for (int i = 0; i < size; i += kLanes) {
    const auto values = load<Floats>(head + i);
    highs = larger(highs, values);
    depths = larger(depths, -values);
    zeros += values * 0.0F;
  }
  const float high = largest_lane(highs);
  const float depth = largest_lane(depths);
  const int middle = 1 << (bits - 1);
  const auto limit = static_cast<float>(middle);
  const float scale = (high >= depth ? -high : depth) / limit + sum_of_lanes(zeros);

  std::int8_t steps[kMaxHeadSize] = {};
  for (int i = 0; i < size; i += kLanes) {
    const Floats exact = std::abs(scale) > 0 ? load<Floats>(head + i) / scale : Floats{};
    store_bytes(steps + i, round_to_ints(-larger(-larger(exact, broadcast(-limit)), broadcast(1 - limit))));
  }
  if (bits == 8) {
    for (int i = 0; i < size; ++i) row[i] = steps[i] + middle;
  } else {
    for (std::int64_t i = 0; i < size / 2; ++i)
      row[i] = (steps[2 * i] + middle) | (steps[2 * i + 1] + middle) << 4;
  }
  return scale;
}

inline void store_head(const HeadPages& pages, int position, const float* head) {
  std::uint8_t* page = pages.page_of(position);
  const std::int64_t row = position % kPageTokens;
  if (pages.quantized()) {
    pages.scales(page)[row] = quantize_row(head, pages.head_size, pages.bits, page + row * pages.row_bytes());
  } else {
    write_row(page, pages.dtype, row * pages.head_size, pages.head_size, head);
  }
}

inline void append_run(const AttentionCall& call, const TokenRun& run) {
  const int size = call.head_size;
  const HeadPages keys(call, true, run.sequence, run.kv_head);
  const HeadPages values(call, false, run.sequence, run.kv_head);
  const std::int64_t column = std::int64_t{run.kv_head} * size;
  Rotation rotation(call, run.sequence);
  alignas(kLineBytes) float head[kMaxHeadSize];
  for (int token = run.first; token < run.first + run.count; ++token) {
    const int position = position_of(call, run.sequence, token);
    read_head(call, call.keys, token, column, call.key_norm_weight, head, round_up(size, kLanes));
    if (keys.quantized()) {
      KeyOffset* offsets = keys.offsets(keys.page_of(position));
      if (position % kPageTokens == 0) choose_offsets(call, rotation, head, offsets);
      for (int i = 0; i < used_offsets(offsets, size); ++i) {
        head[offsets[i].pair] -= offsets[i].low;
        head[offsets[i].pair + size / 2] -= offsets[i].high;
      }
    }
    rotation.apply(head, position);
    if (keys.quantized()) hadamard(head, size);
    store_head(keys, position, head);

    read_row(call.values, token * call.values.strides[0] + column, size, head, round_up(size, kLanes));
    if (call.normalize_values) rms_norm(head, size, nullptr, call.norm_epsilon);
    store_head(values, position, head);
  }
}

}  // namespace
}  // namespace halfbyte::cpu
