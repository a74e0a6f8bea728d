#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/check.h"
#include "core/workspace.h"
#include "ops/attention/cuda/arguments.h"

namespace halfbyte::cuda {
namespace {

constexpr int kNoWindow = 1 << 30;

NewHeads new_heads(const TensorView& matrix, int head_stride, const TensorView& norm_weight,
                   int turned_pairs) {
  return {matrix.data, matrix.strides[0], static_cast<const float*>(norm_weight.data),
          head_stride, turned_pairs,      static_cast<bool>(norm_weight)};
}

PagedHeads paged_heads(const CachePages& pages) {
  return {static_cast<std::byte*>(pages.memory.data), pages.memory.strides[0], pages.memory.strides[1],
          pages.bits};
}

AttentionArguments arguments_of(const AttentionCall& call) {
  const auto integers = [](const TensorView& tensor) {
    return static_cast<const std::int32_t*>(tensor.data);
  };
  const int size = call.head_size;
  const TensorView gates = call.gated ? call.queries.slice(1, size, size) : TensorView{};
  NewHeads values = new_heads(call.values, size, {}, 0);
  values.normalized = call.normalize_values;
  const double soft_cap = call.soft_cap / call.score_scale();
  return {
      .queries = new_heads(call.queries, call.query_stride(), call.query_norm_weight, call.turned_pairs()),
      .gates = new_heads(gates, call.query_stride(), {}, 0),
      .keys = new_heads(call.keys, size, call.key_norm_weight, call.turned_pairs()),
      .values = values,
      .out = call.out.data,
      .key_pages = paged_heads(call.key_pages),
      .value_pages = paged_heads(call.value_pages),
      .page_table = integers(call.page_table),
      .token_starts = integers(call.token_starts),
      .lengths = integers(call.lengths),
      .rope_frequencies = static_cast<const float*>(call.rope_frequencies.data),
      .rope_tables = integers(call.rope_tables),
      .sinks = static_cast<const float*>(call.sinks.data),
      .turned_factor = call.turned_factor,
      .norm_epsilon = call.norm_epsilon,
      .log2_scale = static_cast<float>(std::numbers::log2e * call.score_scale()),
      .soft_cap = static_cast<float>(soft_cap),
      .cap_exponent = static_cast<float>(soft_cap == 0 ? 0 : 2 * std::numbers::log2e / soft_cap),
      .window = call.window == 0 ? kNoWindow : std::min(call.window, kNoWindow),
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
                               call.tasks,
                               call.settled_cache};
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
  if (!call.queries) return;
#ifdef HALFBYTE_HOPPER
  if (gpu_info(device).hopper_kernels) return prompt_attention_sm90(launch, call.max_new_tokens);
#endif
  prompt_attention_sm80(launch, call.max_new_tokens);
}

}  // namespace halfbyte::cuda
