// Attention problems on any back end, and their comparison with the reference.
#pragma once

#include <array>
#include <functional>
#include <ostream>

#include "ops/attention/attention.h"
#include "support/backends.h"

namespace halfbyte::test {

struct Sequence {
  int cached;
  int fresh;
};

/// Bits. 0 is unquantized.
struct Widths {
  int keys = 0;
  int values = 0;
};

inline constexpr std::array<Widths, 3> kEqualWidths{{{0, 0}, {8, 8}, {4, 4}}};
inline constexpr std::array<Widths, 9> kAllWidths{
    {{0, 0}, {8, 8}, {4, 4}, {0, 8}, {8, 4}, {4, 0}, {0, 4}, {8, 0}, {4, 8}}};

/// Changes the random key or value of a position.
using Edit = std::function<void(std::span<float> head, int position)>;

/// Adds about 300, as the key bias of Qwen2 does, to channels that turn fast or slowly.
Edit large_channels(int count, bool fast);

enum class Work { both, append, attend };

struct AttentionSpec {
  int query_heads;
  int kv_heads;
  int head_size;
  std::vector<Sequence> sequences;
  Widths widths;
  Work work = Work::both;
  bool norm = false;
  bool rotary = true;
  bool plain_queries = false;  ///< The cache was filled with the rotation, but the call has none.
  bool invariant = false;
  bool workspace = false;
  bool strided = false;  ///< Rows and pages have gaps between them.
  bool garbage = false;  ///< Unused slots hold random bytes instead of NaN.
  Edit edit_key;
  Edit edit_value;

  // As in AttentionCall.
  int window = 0;
  float soft_cap = 0;
  double scale = 0;
  bool sinks = false;
  int turned_pairs = 0;  ///< If fewer than all. The queries' then get a factor.
  bool two_tables = false;
  bool normalize_values = false;
  bool gated = false;

  friend std::ostream& operator<<(std::ostream& out, const AttentionSpec& spec);
};

/// Sequences on shuffled pages. Unused entries of the table name a page that belongs to nobody.
struct Paging {
  explicit Paging(const AttentionSpec& spec);

  std::vector<std::int32_t> starts{0};
  std::vector<std::int32_t> lengths;
  std::vector<std::int32_t> table;
  int width = 0;
  int pages = 1;
  int most_fresh = 1;
};

using Bytes = std::vector<std::byte>;

/// The keys or the values of a problem.
struct Cache {
  Cache(const AttentionSpec& spec, int pages, Place place, DType dtype, bool keys);

  /// Its pages, in memory that is laid out like `bytes`.
  CachePages pages(const void* data, Device device = {}) const;

  PageLayout layout;
  std::int64_t kv_heads;
  std::int64_t head_stride;
  std::int64_t page_stride;
  DeviceTensor bytes;
};

/// The reference has appended the cached tokens, and the fresh ones too if the call only attends.
struct AttentionProblem {
  AttentionProblem(const AttentionSpec& spec, Place place, DType dtype);

  AttentionCall call() const;

  /// The call on the host's images, with pages at these addresses.
  AttentionCall host_call(const void* key_bytes, const void* value_bytes) const;

  /// Puts the caches and the output back as they were.
  void reset() const;

  /// Holds the device's pages against the reference's, and its output against the reference on its own pages.
  void check() const;

  AttentionSpec spec;
  Paging paging;
  Place place;
  DeviceTensor queries, keys, values, out, frequencies, query_norm, key_norm, table, starts, lengths,
      workspace, sinks, rope_tables;
  Cache key_cache, value_cache;
};

class AttentionTest : public BackendTest {
 protected:
  static void run(const AttentionCall& call);
  void check(const AttentionSpec& spec) const;

  /// Checks the next token after `cached` ones, with other sequences, and then many tokens at once.
  void check_decode_and_prefill(AttentionSpec spec, int cached = 150) const;
};

}  // namespace halfbyte::test
