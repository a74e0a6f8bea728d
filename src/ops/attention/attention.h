// Causal attention over a paged KV cache.
#pragma once

#include <cstdint>

#include <array>
#include <cstddef>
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

/// One layer's causal self-attention for the new tokens of several sequences, which lie one after another.
/// It normalizes and rotates the queries and keys (if asked), appends the keys and values to the cache, and
/// attends to each sequence's whole cache as it is then stored, with the scale 1 / sqrt(head_size).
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

  TensorView out;  ///< Contiguous, of the queries' shape and type.

  /// float32 [head_size / 2]. Channels i and i + head_size / 2 turn by the float32 product position *
  /// frequency[i].
  TensorView rope_frequencies;  ///< Optional.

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

  Stream stream;
  Workspace workspace;
};

namespace ops {

void attention(const AttentionCall& call);

/// Enough workspace for any call with these heads and up to `sequences` sequences.
std::size_t attention_workspace_bytes(Device device, int query_heads, int head_size, int sequences);

/// Throws an UnsupportedError unless the device has kernels for this head size.
void check_head_size(Device device, int head_size);

}  // namespace ops

HALFBYTE_DECLARE_KERNELS(void attention(const AttentionCall& call);
                         std::size_t attention_workspace_bytes(Device device, int query_heads, int head_size,
                                                               int sequences);)

namespace cpu {
inline constexpr int kMaxHeadSize = 512;
}
namespace cuda {
inline constexpr std::array kHeadSizes{64, 96, 128, 256};
}

}  // namespace halfbyte
