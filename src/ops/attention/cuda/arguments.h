// An AttentionCall as the kernels take it, and their launchers.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/arithmetic.h"
#include "device/cuda/launch.h"
#include "ops/attention/attention.h"

namespace halfbyte::cuda {

/// The queries, gates, keys or values of the new tokens. `data` is null if the call has none.
struct NewHeads {
  const void* data;
  std::int64_t stride;
  const float* norm_weight;
  int head_stride;
  int turned_pairs;
  bool normalized;

  template <class T>
  HALFBYTE_HOST_DEVICE const T* at(std::int64_t token, int head) const {
    return static_cast<const T*>(data) + token * stride + head * head_stride;
  }
};

struct PagedHeads {
  std::byte* data;
  std::int64_t page_stride;
  std::int64_t head_stride;
  int bits;

  HALFBYTE_HOST_DEVICE std::byte* at(int page, int head) const {
    return data + page * page_stride + head * head_stride;
  }
};

struct AttentionArguments {
  NewHeads queries;
  NewHeads gates;
  NewHeads keys;
  NewHeads values;
  void* out;
  PagedHeads key_pages;
  PagedHeads value_pages;
  const std::int32_t* page_table;
  const std::int32_t* token_starts;
  const std::int32_t* lengths;
  const float* rope_frequencies;
  const std::int32_t* rope_tables;
  const float* sinks;
  float turned_factor;
  float norm_epsilon;
  float log2_scale;    ///< Takes a score to the exponent of 2 that softmax needs.
  float soft_cap;      ///< Of a score that is not yet scaled, or 0.
  float cap_exponent;  ///< Takes such a score to the exponent of 2 in its tanh.
  int window;          ///< Longer than any sequence if there is none.
  int cache_pages;
  int page_table_width;
  int sequences;
  int query_heads;
  int kv_heads;

  /// Query heads that share one key and value head.
  HALFBYTE_HOST_DEVICE int group() const { return query_heads / kv_heads; }

  HALFBYTE_HOST_DEVICE const std::int32_t* pages_of(int sequence) const {
    return page_table + std::int64_t{sequence} * page_table_width;
  }
};

struct AttentionLaunch {
  Queue queue;
  AttentionArguments arguments;
  DType dtype;
  int head_size;
  AttentionPlan plan;
  const AttentionTask* tasks;  ///< Null without a plan.
  bool settled_cache;
};

/// Calls `function.operator()<kHeadSize>()`.
template <std::size_t kIndex = 0, class Function>
void with_head_size(int head_size, Function function) {
  if constexpr (kIndex < kHeadSizes.size()) {
    if (head_size != kHeadSizes[kIndex]) return with_head_size<kIndex + 1>(head_size, function);
    function.template operator()<kHeadSizes[kIndex]>();
  }
}

/// A part of a call's work list. Without `tasks`, there are `count` sequences, all divided alike.
struct TaskList {
  const AttentionTask* tasks = nullptr;
  int count = 0;
};

/// What the blocks that divided a sequence's pages leave in the workspace. A sequence's results are [query
/// heads, parts], and come after those of `AttentionTask::first_result` parts.
struct SplitResults {
  int splits;          ///< Of every sequence, without a list. With one, no sequence has more.
  float* outputs;      ///< A head's channels for each result.
  float* log_weights;  ///< The base-2 logarithm of each result's total weight.
};

void merge_splits(const AttentionLaunch& call, const SplitResults& results, TaskList merges);

/// For the rows from `first_token` up to `end_token`.
void append_to_cache(const AttentionLaunch& call, int first_token, int end_token);

/// For one query token in each sequence, or in those of the plan. It also appends, if the call has keys.
void decode_attention(const AttentionLaunch& call, Workspace workspace);

/// For any number of query tokens, over a cache that already holds their keys. A token's result does not
/// depend on the others in the call.
void prompt_attention_sm80(const AttentionLaunch& call, int max_new_tokens);
void prompt_attention_sm90(const AttentionLaunch& call, int max_new_tokens);

}  // namespace halfbyte::cuda
