#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/check.h"
#include "core/workspace.h"
#include "ops/attention/cuda/arguments.h"

namespace halfbyte::cuda {
namespace {

NewHeads new_heads(const TensorView& matrix, const TensorView& norm_weight) {
  return {matrix.data, matrix.strides[0], static_cast<const float*>(norm_weight.data)};
}

PagedHeads paged_heads(const CachePages& pages) {
  return {static_cast<std::byte*>(pages.memory.data), pages.memory.strides[0], pages.memory.strides[1],
          pages.bits};
}

AttentionArguments arguments_of(const AttentionCall& call) {
  const auto integers = [](const TensorView& tensor) {
    return static_cast<const std::int32_t*>(tensor.data);
  };
  return {.queries = new_heads(call.queries, call.query_norm_weight),
          .keys = new_heads(call.keys, call.key_norm_weight),
          .values = new_heads(call.values, {}),
          .out = call.out.data,
          .key_pages = paged_heads(call.key_pages),
          .value_pages = paged_heads(call.value_pages),
          .page_table = integers(call.page_table),
          .token_starts = integers(call.token_starts),
          .lengths = integers(call.lengths),
          .rope_frequencies = static_cast<const float*>(call.rope_frequencies.data),
          .norm_epsilon = call.norm_epsilon,
          .log2_scale = static_cast<float>(std::numbers::log2e * call.score_scale()),
          .cache_pages =
              static_cast<int>(std::min(call.key_pages.memory.shape[0], call.value_pages.memory.shape[0])),
          .page_table_width = static_cast<int>(call.page_table.shape[1]),
          .sequences = static_cast<int>(call.lengths.shape[0]),
          .query_heads = call.query_heads,
          .kv_heads = call.kv_heads};
}

}  // namespace

void attention(const AttentionCall& call) {
  constexpr std::int64_t kMaxSequences = 65535;  // A grid's y and z.
  if (call.lengths.shape[0] > kMaxSequences) {
    fail("lengths: expected at most ", kMaxSequences, " sequences on a GPU, found ", call.lengths.shape[0]);
  }
  const AttentionLaunch launch{{call.lengths.device, call.stream},
                               arguments_of(call),
                               call.dtype(),
                               call.head_size,
                               call.plan,
                               call.tasks};
  const Device device = call.lengths.device;
  const std::size_t bytes = call.queries ? attention_workspace_bytes(device, call.query_heads, call.head_size,
                                                                     launch.arguments.sequences)
                                         : 0;
  const auto memory = ops::borrow_workspace(call.workspace, bytes, device, call.stream);
  int decoded = call.plan.decode_sequences;
  if (call.tasks == nullptr) {
    decoded =
        call.queries && call.max_new_tokens == 1 && !call.batch_invariant ? launch.arguments.sequences : 0;
  }
  if (decoded > 0) decode_attention(launch, {memory.get(), bytes});
  if (decoded == launch.arguments.sequences) return;
  if (call.keys) append_to_cache(launch, decoded, static_cast<int>(call.keys.shape[0]));
  if (call.queries) prefill_attention(launch, call.max_new_tokens);
}

}  // namespace halfbyte::cuda
