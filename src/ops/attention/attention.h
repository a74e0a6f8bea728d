// Causal attention over a paged KV cache.
#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "device/dispatch.h"
#include "halfbyte/tensor.h"
#include "ops/attention/kv_page.h"

namespace halfbyte {

/// One layer's keys or values.
struct CachePages {
  /// uint8 [pages, kv_heads, PageLayout::bytes()]. The address and the first two strides are multiples of 16.
  TensorView memory;
  int bits = 16;  ///< As in PageLayout.
};

/// How one layer's part of a cache page is laid out: the keys of all heads, and then their values.
struct LayerPages {
  int kv_heads = 0;
  int head_size = 0;
  int key_bits = 16;
  int value_bits = 16;

  std::size_t bytes() const;

  /// The keys or the values in `pages` pages, whose first part is at `first` and which are `stride` bytes
  /// apart.
  CachePages view(bool keys, void* first, std::int64_t pages, std::size_t stride, Device device) const;
};

/// What a few blocks of a GPU do together, one for each KV head.
struct alignas(16) AttentionTask {
  std::int32_t sequence = 0;

  /// For one token, which of `parts` runs of the sequence's pages. For more, which tile of its query rows.
  std::int32_t part = 0;
  std::int32_t parts = 1;

  /// If `parts` is more than 1, how many parts of divided sequences come before this sequence's.
  std::int32_t first_result = 0;
};

/// The work list of a call on a GPU, from `ops::plan_attention`. Without one, every sequence gets the blocks
/// that the longest could need.
struct AttentionPlan {
  /// The first so many sequences have one token each, and take the decode kernel.
  std::int32_t decode_sequences = 0;

  // The list has these, in this order. Divided sequences without merge tasks have equally many parts, which
  // merge as a cluster.
  std::int32_t decode_tasks = 0;
  std::int32_t merge_tasks = 0;
  std::int32_t prompt_tasks = 0;

  std::int32_t size() const { return decode_tasks + merge_tasks + prompt_tasks; }
};

/// One layer's causal self-attention for the new tokens of several sequences, which lie one after another.
/// It normalizes and rotates the queries and keys (if asked), appends the keys and values to the cache, and
/// attends to each sequence's cache as it is then stored, with scores times `score_scale`.
///
/// Without `queries` and `out` it only appends. Without `keys` and `values` it only attends: the queries then
/// belong to each sequence's last positions.
///
/// Everything that changes from one decode step to the next is read from tensors, so a captured call can be
/// replayed. Cache slots beyond a sequence's length may hold anything, NaN included.
struct AttentionCall {
  int query_heads = 0;  ///< A multiple of `kv_heads`, even without queries.
  int kv_heads = 0;
  int head_size = 0;

  // Matrices of one float type, with contiguous rows and any row stride. They are only read. On a GPU, their
  // addresses and strides are multiples of 4 bytes.
  TensorView queries;  ///< [tokens, query_heads * head_size]
  TensorView keys;     ///< [tokens, kv_heads * head_size]
  TensorView values;   ///< As keys.

  TensorView out;  ///< Contiguous [tokens, query_heads * head_size], of the queries' type.

  /// Optional float32 [R], with R at most head_size / 2 and even on a GPU. Channels i and i + R turn by the
  /// float32 product position * frequency[i]. With `rope_tables` it is [tables, R].
  TensorView rope_frequencies;

  /// float32 [head_size], both or neither: an RMS norm of each query and key head, before the rotation.
  TensorView query_norm_weight;
  TensorView key_norm_weight;
  float norm_epsilon = 0;

  CachePages key_pages;
  CachePages value_pages;

  TensorView page_table;  ///< Contiguous int32 [sequences, any]: the pages of each sequence, in order.
  TensorView
      token_starts;    ///< int32 [sequences + 1]: sequence s owns rows token_starts[s] up to the next start.
  TensorView lengths;  ///< int32 [sequences]: tokens in the cache once the new ones are appended.

  /// The most new tokens of any sequence. Each has at least one.
  int max_new_tokens = 1;

  /// The type of queries, keys and values.
  DType dtype() const { return queries ? queries.dtype : keys.dtype; }

  /// Makes a token's bits independent of the other sequences and of how its own was cut into calls.
  bool batch_invariant = false;

  /// Optional, for a call with queries and keys. `tasks` is on the device. It is read before earlier kernels
  /// have ended, so a copy must have put it there.
  AttentionPlan plan;
  const AttentionTask* tasks = nullptr;

  Stream stream;
  Workspace workspace;

  double scale = 0;  ///< Positive, or 0 for 1 / sqrt(head_size).
  double score_scale() const { return scale != 0 ? scale : 1 / std::sqrt(head_size); }

  /// A query sees itself and the `window - 1` tokens before it, or with 0 all of them. Pages that no query
  /// sees are not read, and need not be in the table.
  int window = 0;

  float soft_cap = 0;  ///< If not 0, each scaled score s becomes soft_cap * tanh(s / soft_cap).

  /// Optional float32 [query_heads]: one more score in each softmax, which is not scaled and has no value.
  TensorView sinks;

  TensorView rope_tables;         ///< Optional int32 [sequences]: each one's row of `rope_frequencies`.
  float turned_factor = 1;        ///< Multiplies the queries' channels that turn.
  bool normalize_values = false;  ///< With an RMS norm of each head that has no weight.

  /// Each query head is followed by as many gates, whose sigmoids multiply its output.
  bool gated = false;

  /// Promises that a copy, and not a kernel, has come between this call and whatever wrote its tables, its
  /// frequencies and the cache. A GPU then reads those before earlier kernels have ended.
  bool settled_cache = false;

  int turned_pairs() const {
    return rope_frequencies ? static_cast<int>(rope_frequencies.shape[rope_frequencies.rank - 1]) : 0;
  }
  int query_stride() const { return gated ? 2 * head_size : head_size; }
};

namespace ops {

void attention(const AttentionCall& call);

/// Enough workspace for any call with these heads and up to `sequences` sequences.
std::size_t attention_workspace_bytes(Device device, int query_heads, int head_size, int sequences);

/// Throws an UnsupportedError unless the device has kernels for this head size.
void check_head_size(Device device, int head_size);

/// Throws unless the device can turn so many pairs of such a head.
void check_turned_pairs(Device device, int head_size, std::int64_t pairs);

}  // namespace ops

HALFBYTE_DECLARE_KERNELS(void attention(const AttentionCall& call);
                         std::size_t attention_workspace_bytes(Device device, int query_heads, int head_size,
                                                               int sequences);)

namespace cpu {
inline constexpr int kMaxHeadSize = 512;
}
namespace cuda {
inline constexpr std::array kHeadSizes{64, 96, 128, 256, 512};
}

}  // namespace halfbyte
