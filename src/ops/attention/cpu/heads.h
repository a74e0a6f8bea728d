// What happens to one query or key head before it meets the cache, and where its page lies.
#pragma once

#include "device/cpu/vectors.h"

namespace halfbyte::cpu {
namespace {

HALFBYTE_INLINE std::int32_t int_at(const TensorView& tensor, std::int64_t index) {
  return static_cast<const std::int32_t*>(tensor.data)[index];
}

HALFBYTE_INLINE int position_of(const AttentionCall& call, int sequence, int token) {
  return int_at(call.lengths, sequence) - (int_at(call.token_starts, sequence + 1) - token);
}

/// The keys or the values of one head of one sequence.
struct HeadPages : PageLayout {
  HeadPages(const AttentionCall& call, bool of_keys, int sequence, int kv_head) {
    const CachePages& pages = of_keys ? call.key_pages : call.value_pages;
    head_size = call.head_size;
    bits = pages.bits;
    keys = of_keys;
    dtype = call.dtype();
    first = static_cast<std::uint8_t*>(pages.memory.data) + kv_head * pages.memory.strides[1];
    stride = pages.memory.strides[0];
    table = static_cast<const std::int32_t*>(call.page_table.data) + sequence * call.page_table.shape[1];
  }

  std::uint8_t* page_of(int position) const { return first + table[position / kPageTokens] * stride; }
  float* scales(std::uint8_t* page) const { return reinterpret_cast<float*>(page + scales_byte()); }
  KeyOffset* offsets(std::uint8_t* page) const { return reinterpret_cast<KeyOffset*>(page + offsets_byte()); }

  DType dtype;
  std::uint8_t* first;
  std::int64_t stride;
  const std::int32_t* table;
};

/// Stops at a pair outside the head too, so that no bytes in a page lead out of bounds.
HALFBYTE_INLINE int used_offsets(const KeyOffset* offsets, int head_size) {
  for (int i = 0; i < kKeyOffsets; ++i) {
    const auto& [pair, frequency, low, high] = offsets[i];
    if ((low == 0 && high == 0) || pair < 0 || pair >= head_size / 2) return i;
  }
  return kKeyOffsets;
}

HALFBYTE_INLINE void scale_row(float* values, int count, float factor) {
  for (int i = 0; i < count; i += kLanes) store(values + i, load<Floats>(values + i) * factor);
}

/// Reads a query or key head from column `first`, filled up to `padded` with zeros. It is normalized if there
/// is a weight, and has the pages' order of channels.
inline void read_head(const AttentionCall& call, const TensorView& matrix, int token, std::int64_t first,
                      const TensorView& weight, float* head, int padded) {
  read_row(matrix, token * matrix.strides[0] + first, call.head_size, head, padded);
  if (weight) rms_norm(head, call.head_size, static_cast<const float*>(weight.data), call.norm_epsilon);
  const std::int64_t turned = call.turned_pairs();
  std::rotate(head + turned, head + 2 * turned, head + turned + call.head_size / 2);
}

/// The rotary embedding of one sequence. It keeps the angles of the last position.
class Rotation {
 public:
  Rotation(const AttentionCall& call, int sequence)
      : half_(call.head_size / 2), turned_(call.turned_pairs()) {
    const std::int64_t table = call.rope_tables ? int_at(call.rope_tables, sequence) : 0;
    read_row(call.rope_frequencies, table * turned_, turned_, frequencies_, round_up(half_, kLanes));
  }

  float frequency(int pair) const { return frequencies_[pair]; }

  /// `factor` multiplies the channels that turn.
  void apply(float* head, int position, float factor = 1) {
    for (int i = 0; i < turned_ && position != position_; i += kLanes) {
      const auto [cosine, sine] = sine_cosine(load<Floats>(frequencies_ + i) * static_cast<float>(position));
      store(cosines_ + i, cosine);
      store(sines_ + i, sine);
    }
    position_ = position;
    for (int i = 0; i < turned_; ++i) {
      const float low = head[i] * factor;
      const float high = head[i + half_] * factor;
      head[i] = low * cosines_[i] - high * sines_[i];
      head[i + half_] = high * cosines_[i] + low * sines_[i];
    }
  }

 private:
  int half_;
  int turned_;
  int position_ = -1;
  float frequencies_[kMaxHeadSize / 2];
  float cosines_[kMaxHeadSize / 2];
  float sines_[kMaxHeadSize / 2];
};

template <int kDistance = 1>
HALFBYTE_INLINE Floats butterflies_across_lanes(Floats values, int block) {
  if (kDistance >= block) return values;
  values = shuffle<swapped_lane<kDistance>>(values, values) +
           ((lane_numbers() & kDistance) != 0 ? -values : values);
  if constexpr (2 * kDistance < kLanes) return butterflies_across_lanes<2 * kDistance>(values, block);
  return values;
}

/// The matrix of ops/attention/kv_page.h. `head` is padded with zeros to whole vectors.
inline void hadamard(float* head, int size) {
  const int block = hadamard_block(size);
  const float factor = 1 / std::sqrt(static_cast<float>(2 * block));
  for (int i = 0; i < size; i += kLanes) {
    store(head + i, butterflies_across_lanes(load<Floats>(head + i) * factor, block));
  }
  const auto butterflies = [&](int distance) {
    for (int first = 0; first < size; first += 2 * distance) {
      for (int i = first; i < first + distance; ++i) {
        const float low = head[i];
        head[i] = low + head[i + distance];
        head[i + distance] = low - head[i + distance];
      }
    }
  };
  for (int distance = kLanes; distance < block; distance *= 2) butterflies(distance);
  butterflies(size / 2);
}

}  // namespace
}  // namespace halfbyte::cpu
