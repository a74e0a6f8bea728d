#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "halfbyte/device.h"
#include "halfbyte/tensor.h"

namespace halfbyte {

struct KvCacheOptions {
  Device device;
  int sequences = 1;
  int kv_heads = 0;
  int head_size = 0;
  DType dtype = DType::float16;  ///< Of queries, keys, values and outputs. 16 bits on a GPU.

  // 4 or 8; or the size of `dtype`, which leaves them unquantized.
  int key_bits = 8;
  int value_bits = 8;

  /// R values, at most head_size / 2 and on a GPU an even number. The cache then rotates queries and keys: at
  /// each position, channels i and i + R turn by position * rope_frequencies[i].
  std::vector<float> rope_frequencies;

  /// A limit on the memory of the pages; 0 means none.
  std::size_t max_bytes = 0;

  /// Makes a token's output independent of the other sequences and of how its own was cut into calls.
  bool batch_invariant = false;

  double scale = 0;  ///< Multiplies the scores. 0 stands for 1 / sqrt(head_size).

  /// If not 0, a query sees itself and the `window - 1` tokens before it. Each append then gives back the
  /// pages that none of its tokens sees, so `attend` and `crop` can go back as far as the start of the last
  /// one.
  int window = 0;

  float soft_cap = 0;  ///< If not 0, each scaled score s becomes soft_cap * tanh(s / soft_cap).

  /// Empty, or one for each query head: a further score in its softmax, which is not scaled and has no value.
  std::vector<float> sinks;
};

/// The keys and values of one attention layer, for several sequences of uneven lengths.
///
/// Queries, keys and values are matrices [tokens, heads * head_size] on the cache's device, with contiguous
/// rows and any row stride. They hold one sequence's tokens after another's: `counts[s]` of sequence s, which
/// may be 0. Without `counts`, all sequences have the same number.
///
/// On a GPU, work is queued on `stream`; the caller orders the work of different streams. A call waits for
/// the device only if the cache has to grow. A call that throws leaves every sequence as it was; if the cache
/// is full, it throws OutOfMemoryError.
///
/// A call captured in a CUDA graph changes no length. Each replay must follow an `advance`, and works on the
/// positions that this added. After a capture the cache keeps its memory and its number of sequences.
class KvCache {
 public:
  using Integers = std::span<const std::int32_t>;

  explicit KvCache(const KvCacheOptions& options);
  KvCache(KvCache&&) noexcept;
  KvCache& operator=(KvCache&&) noexcept;
  ~KvCache();

  void append(const TensorView& keys, const TensorView& values, Integers counts = {}, Stream stream = {});

  /// Causal attention for queries at each sequence's last positions. The
  /// query heads are a multiple of the KV heads. `out` is contiguous, and of the queries' shape.
  /// A call that needs a workspace and is given none takes one from the stream-ordered allocator.
  void attend(const TensorView& queries, const TensorView& out, Integers counts = {}, Stream stream = {},
              Workspace workspace = {});

  void append_and_attend(const TensorView& queries, const TensorView& keys, const TensorView& values,
                         const TensorView& out, Integers counts = {}, Stream stream = {},
                         Workspace workspace = {});

  /// Enough workspace for any call with this many query heads, at the present number of sequences.
  std::size_t workspace_bytes(int query_heads) const;

  /// Makes room for each of the present number of sequences to have `length` tokens. With a window, that is
  /// room for appends of up to 64 tokens.
  void reserve(std::int32_t length, Stream stream = {});

  /// Lengthens every sequence by `tokens` positions, for the replay of a captured call to fill.
  void advance(std::int32_t tokens = 1, Stream stream = {});

  /// Sequence i becomes what sequence `indices[i]` was: this drops, reorders and repeats. Repeated sequences
  /// share their pages.
  void select(Integers indices);

  /// Keeps at most the first `lengths[s]` tokens of each sequence.
  void crop(Integers lengths);

  /// Writes what is stored for one sequence to contiguous float32 host matrices [length, kv_heads *
  /// head_size]. The keys are rotated, and pages that a window has given back are zeros. It waits for
  /// `stream`.
  void dequantize(int sequence, const TensorView& keys, const TensorView& values, Stream stream = {}) const;

  std::vector<std::int32_t> lengths() const;

  /// As given, but for `sequences`, which follows `select`.
  KvCacheOptions options() const;

  /// The memory that the cache holds on its device, unused pages included.
  std::size_t bytes() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace halfbyte
