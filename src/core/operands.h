// The arguments of each operator and what it computes. The reference and both back ends take these structs;
// src/ops checks them first.
#pragma once

#include <cstdint>

#include "core/kv_page.h"
#include "halfbyte/tensor.h"

namespace halfbyte {

enum class ZeroKind { symmetric, integer, offset };

/// A weight matrix without its values: enough to choose its kernels and to know its size.
struct WeightFormat {
  std::int64_t out_features = 0;
  std::int64_t in_features = 0;
  int bits = 4;                 ///< 2, 3, 4 or 8; 16 or 32 if dense.
  std::int64_t group_size = 0;  ///< Unused if dense.
  ZeroKind zero_kind = ZeroKind::symmetric;
  std::int64_t ordered_columns = 0;    ///< The length of the input order; 0 if there is none.
  DType dense_dtype = DType::float16;  ///< Unused if quantized.
  bool int8_inputs = false;            ///< A W8A8 layer.

  constexpr bool dense() const { return bits >= 16; }
  constexpr std::int64_t columns() const { return ordered_columns > 0 ? ordered_columns : in_features; }
};

/// What happens to the product p = x * W^T + bias, in float32, before it is stored.
enum class Ending {
  none,    ///< y = p
  add,     ///< y = other + p
  gate,    ///< y = silu(other) * p
  swiglu,  ///< y[m, j] = silu(p[m, 2j]) * p[m, 2j + 1], so y has N / 2 columns
};

/// Matrices have contiguous rows and any row stride.
struct LinearCall {
  TensorView x;  ///< [M, K]
  TensorView y;  ///< [M, N], of x's type or float32. Must not overlap x.

  /// float32 [K]. If given, each row of x is first replaced by x * norm_weight / sqrt(mean(x^2) +
  /// norm_epsilon).
  /// Like the weights, it may be read before earlier work on the stream has finished.
  TensorView norm_weight;
  float norm_epsilon = 0;

  /// Optional float32 [M]: multiplies each row of x * W^T, before the bias.
  TensorView row_scales;

  Ending ending = Ending::none;
  TensorView other;  ///< For `add` and `gate`: y's shape and type. May be y itself.

  Stream stream;
  Workspace workspace;
};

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

/// How one row of logits becomes a token.
///
/// At temperature 0 it is the lowest index of the largest logit. Otherwise, with z = logits / temperature:
/// keep the `top_k` largest z; of those, keep the fewest largest whose share of the kept softmax reaches
/// `top_p`; both cuts keep all ties. The token is the kept i with the largest z[i] - log(-log(u)), where
/// u = random_unit(seed, i). That draws from the softmax, and gives the same token on every device.
/// A NaN counts as minus infinity.
struct SamplingRow {
  /// Stands for the token of a row whose largest logit is not finite.
  static constexpr std::int32_t kNotFinite = -1;

  std::uint64_t seed = 0;  ///< The caller changes it for every token.
  float temperature = 0;
  float top_p = 1;
  std::int32_t top_k = 0;  ///< 0 keeps all.
};

struct SampleCall {
  TensorView logits;                  ///< Contiguous float32 [rows, vocabulary]
  const SamplingRow* rows = nullptr;  ///< [rows], on the logits' device.
  TensorView tokens;                  ///< Output: int32 [rows]
  Stream stream;
};

/// out[i] = table[indices[i]]. The caller keeps the indices in range.
struct GatherCall {
  TensorView table;    ///< Contiguous [any, width]; not given when the table is a layer's weights.
  TensorView indices;  ///< int32 [rows]
  TensorView out;      ///< Contiguous [rows, width]
  Stream stream;
};

}  // namespace halfbyte
