// An AttentionCall as the kernels take it, and their launchers.
#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>

#include "core/arithmetic.h"
#include "cuda/common/launch.h"
#include "cuda/decoder_kernels.h"

namespace halfbyte::cuda {

struct AttentionArguments {
  void* qkv;
  void* out;
  void* key_pages;
  void* value_pages;
  const std::int32_t* page_table;
  const std::int32_t* token_starts;
  const std::int32_t* lengths;
  const float* rope_frequencies;
  const float* query_norm_weight;
  const float* key_norm_weight;
  float norm_epsilon;
  float log2_scale;  ///< Takes a score to the exponent of 2 that softmax needs.
  int page_table_width;
  int sequences;
  int query_heads;
  int kv_heads;

  explicit AttentionArguments(const AttentionCall& call)
      : qkv(call.qkv.data),
        out(call.out.data),
        key_pages(call.key_pages.data),
        value_pages(call.value_pages.data),
        page_table(static_cast<const std::int32_t*>(call.page_table.data)),
        token_starts(static_cast<const std::int32_t*>(call.token_starts.data)),
        lengths(static_cast<const std::int32_t*>(call.lengths.data)),
        rope_frequencies(static_cast<const float*>(call.rope_frequencies.data)),
        query_norm_weight(static_cast<const float*>(call.query_norm_weight.data)),
        key_norm_weight(static_cast<const float*>(call.key_norm_weight.data)),
        norm_epsilon(call.norm_epsilon),
        log2_scale(static_cast<float>(std::numbers::log2e / std::sqrt(call.head_size))),
        page_table_width(static_cast<int>(call.page_table.shape[1])),
        sequences(static_cast<int>(call.lengths.shape[0])),
        query_heads(call.query_heads),
        kv_heads(call.kv_heads) {}

  /// Query heads that share one key and value head.
  HALFBYTE_HOST_DEVICE int group() const { return query_heads / kv_heads; }

  /// Heads are numbered through the queries, the keys and the values. Offsets are in heads.
  HALFBYTE_HOST_DEVICE std::int64_t qkv_offset(std::int64_t token, int head) const {
    return token * (query_heads + 2 * kv_heads) + head;
  }
  HALFBYTE_HOST_DEVICE std::int64_t cache_offset(int sequence, int kv_head, int position) const {
    const std::int64_t page = page_table[std::int64_t{sequence} * page_table_width + position / kPageTokens];
    return (page * kv_heads + kv_head) * kPageTokens + position % kPageTokens;
  }
};

/// Calls `function.operator()<kHeadSize>()`.
template <std::size_t kIndex = 0, class Function>
void with_head_size(int head_size, Function function) {
  if constexpr (kIndex < kHeadSizes.size()) {
    if (head_size != kHeadSizes[kIndex]) return with_head_size<kIndex + 1>(head_size, function);
    function.template operator()<kHeadSizes[kIndex]>();
  }
}

/// For one new token in each sequence.
void decode_attention(const AttentionCall& call);

/// For any number of new tokens. A token's result does not depend on the others in the call.
void prefill_attention(const AttentionCall& call);

}  // namespace halfbyte::cuda
