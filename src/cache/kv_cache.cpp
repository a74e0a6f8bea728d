#include "halfbyte/kv_cache.h"

#include <algorithm>
#include <mutex>
#include <numeric>

#include "cache/checks.h"
#include "cache/device_tables.h"
#include "cache/page_book.h"
#include "core/check_number.h"
#include "core/runtime.h"
#include "core/tensor_checks.h"
#include "ops/attention/reference.h"
#include "ops/reference.h"

namespace halfbyte {
namespace {

/// A cache that grows by itself takes one spare page for this many. More would eat into what quantizing
/// saves. With fewer, growing would show next to attention, which reads every page at every step.
constexpr std::int64_t kPagesPerSpare = 64;

LayerPages layout_of(const KvCacheOptions& options) {
  return {options.kv_heads, options.head_size, options.key_bits, options.value_bits};
}

cache::PagePool pool_of(const KvCacheOptions& options) {
  const std::size_t bytes = layout_of(options).bytes();
  const std::size_t most = std::min<std::size_t>(options.max_bytes / bytes, cache::PagePool::kMostPages);
  return {options.device, bytes,
          options.max_bytes > 0 ? static_cast<std::int64_t>(most) : cache::PagePool::kMostPages};
}

/// Sets the call's KV heads, head size and pages.
void describe(const KvCacheOptions& options, const cache::PagePool& pool, AttentionCall& call) {
  call.kv_heads = options.kv_heads;
  call.head_size = options.head_size;
  for (const bool keys : {true, false}) {
    (keys ? call.key_pages : call.value_pages) =
        layout_of(options).view(keys, pool.data(), pool.pages(), pool.page_bytes(), pool.device());
  }
}

}  // namespace

class KvCache::State {
 public:
  explicit State(const KvCacheOptions& given)
      : options(ops::checked(given)), pool(pool_of(options)), book(pool, options.sequences) {
    std::vector<float> constants = options.rope_frequencies;
    constants.insert(constants.end(), options.sinks.begin(), options.sinks.end());
    if (constants.empty()) return;
    Runtime& runtime = Runtime::of(options.device);
    constants_ = runtime.allocate(constant_bytes());
    runtime.copy_now(constants_.get(), constants.data(), constant_bytes());
  }

  /// `call` has its checked tensors, its query heads, its stream and its workspace.
  void run(AttentionCall call, Integers given_counts) {
    const std::int64_t tokens = (call.queries ? call.queries : call.keys).shape[0];
    const std::vector<std::int32_t> counts = ops::resolve_counts(given_counts, tokens, options.sequences);
    if (tokens == 0) return;
    call.max_new_tokens = std::ranges::max(counts);
    if (Runtime::of(options.device).is_capturing(call.stream)) return record(call, counts);

    const std::vector<std::int32_t> before = book.lengths();
    try {
      if (call.keys) {
        extend(counts, call.stream);
      } else {
        for (std::size_t s = 0; s < counts.size(); ++s) check_queries_fit(s, counts[s]);
        fit_tables(0);
      }
      tables_.describe(book, counts, call);
      launch(call);
    } catch (...) {
      book.crop(before);
      throw;
    }
    if (call.keys) book.slide(counts, options.window);
  }

  void reserve(std::int32_t length, Stream stream) {
    std::int64_t pages = 0;
    for (std::size_t s = 0; s < book.lengths().size(); ++s) {
      const std::int64_t all = ceil_div(std::max(book.lengths()[s], length), kPageTokens);
      // A window holds what it has now, or else the pages of two appends and those before them.
      const std::int64_t held =
          std::ssize(book.pages_of(s)) - std::ranges::count(book.pages_of(s), cache::kNoPage);
      pages += options.window == 0
                   ? all
                   : std::min(all, std::max<std::int64_t>(held + 1, options.window / kPageTokens + 4));
    }
    fit_pages(pages, 0, stream);
    fit_tables(length);
  }

  void advance(std::int32_t tokens, Stream stream) {
    const std::vector<std::int32_t> counts(options.sequences, tokens);
    for (const auto& [page, source] : extend(counts, stream)) {
      // Key offsets hold indices, so a page must be safe to read even if no replay follows.
      if (source == cache::kNoPage)
        Runtime::of(options.device).fill(pool.address(page), 0, pool.page_bytes(), stream);
    }
    AttentionCall call{.stream = stream};
    tables_.describe(book, counts, call);
    book.slide(counts, options.window);
  }

  void check_not_capturing(const char* name, Stream stream) const {
    if (Runtime::of(options.device).is_capturing(stream))
      fail<UnsupportedError>(name, " cannot be captured in a graph");
  }

  std::size_t bytes() const { return pool.bytes() + tables_.bytes() + constant_bytes(); }

  std::mutex mutex;
  KvCacheOptions options;
  cache::PagePool pool;
  ops::PageBook book;
  bool captured = false;  ///< A graph holds the addresses of the pages and the tables.

 private:
  std::size_t constant_bytes() const {
    return (options.rope_frequencies.size() + options.sinks.size()) * sizeof(float);
  }

  void check_queries_fit(std::size_t sequence, std::int32_t count) const {
    const std::int32_t length = book.lengths()[sequence];
    if (count > length)
      fail("queries: expected at most ", length, " for sequence ", sequence, ", its length, found ", count);
    if (!book.reaches(sequence, length - count, options.window))
      fail("queries: the first of ", count, " for sequence ", sequence,
           " sees pages that the window has given back");
  }

  void launch(AttentionCall& call) const {
    describe(options, pool, call);
    const std::int64_t pairs = std::ssize(options.rope_frequencies);
    auto* constants = static_cast<float*>(constants_.get());
    if (pairs > 0) call.rope_frequencies = {constants, DType::float32, {pairs}, options.device};
    if (call.queries && !options.sinks.empty())
      call.sinks = {constants + pairs, DType::float32, {call.query_heads}, options.device};
    call.scale = options.scale;
    call.window = options.window;
    call.soft_cap = options.soft_cap;
    call.batch_invariant = options.batch_invariant;
    ops::attention(call);
  }

  void record(AttentionCall& call, Integers counts) {
    if (std::ranges::min(counts) != call.max_new_tokens) {
      fail<UnsupportedError>("counts: a captured call needs the same number for every sequence");
    }
    if (pool.pages() == 0 || tables_.width() == 0 || tables_.sequences() != options.sequences) {
      fail("a call can be captured only after reserve");
    }
    captured = true;
    tables_.describe_replays(call.max_new_tokens, call);
    launch(call);
  }

  std::vector<cache::PageCopy> extend(Integers counts, Stream stream) {
    std::int64_t longest = 0;
    for (std::size_t s = 0; s < counts.size(); ++s) {
      longest = std::max(longest, std::int64_t{book.lengths()[s]} + counts[s]);
    }
    if (longest > ops::kMaxCacheLength) full("a sequence holds at most ", ops::kMaxCacheLength, " tokens");
    const std::int64_t pages = book.pages_after(counts);
    fit_pages(pages, pages / kPagesPerSpare, stream);
    fit_tables(longest);
    std::vector<cache::PageCopy> taken = book.extend(counts);
    for (const cache::PageCopy& copy : taken) {
      if (copy.from != cache::kNoPage) pool.copy(copy, stream);
    }
    return taken;
  }

  void fit_pages(std::int64_t pages, std::int64_t spare, Stream stream) {
    if (pages <= pool.pages()) return;
    if (captured) full("it needs ", pages, " pages, and cannot grow from ", pool.pages(), " after a capture");
    if (pages > pool.max_pages())
      full("it needs ", pages, " pages of ", pool.page_bytes(), " bytes, and may have ", pool.max_pages());
    try {
      pool.grow(std::min(pages + spare, pool.max_pages()), stream);
    } catch (const OutOfMemoryError& error) {
      full(error.what());
    }
  }

  /// For the present sequences, and for any of `length` tokens.
  void fit_tables(std::int64_t length) {
    length = std::max<std::int64_t>(length, std::ranges::max(book.lengths()));
    const std::int64_t width = std::max(ceil_div(length, kPageTokens), tables_.width());
    if (width == tables_.width() && options.sequences == tables_.sequences()) return;
    if (captured)
      full("after a capture, a sequence holds at most ", tables_.width() * kPageTokens, " tokens");
    tables_ = ops::DeviceTables(options.device, options.sequences, width);
  }

  template <class... Parts>
  [[noreturn]] static void full(const Parts&... parts) {
    fail<OutOfMemoryError>("the KV cache is full: ", parts...);
  }

  ops::DeviceTables tables_;
  std::shared_ptr<void> constants_;  ///< The frequencies, and then the sinks.
};

KvCache::KvCache(const KvCacheOptions& options) : state_(std::make_unique<State>(options)) {}
KvCache::KvCache(KvCache&&) noexcept = default;
KvCache& KvCache::operator=(KvCache&&) noexcept = default;
KvCache::~KvCache() = default;

void KvCache::append(const TensorView& keys, const TensorView& values, Integers counts, Stream stream) {
  const std::scoped_lock lock(state_->mutex);
  const AttentionCall call{
      .query_heads = state_->options.kv_heads, .keys = keys, .values = values, .stream = stream};
  ops::check_keys(call, state_->options);
  state_->run(call, counts);
}

void KvCache::attend(const TensorView& queries, const TensorView& out, Integers counts, Stream stream,
                     Workspace workspace) {
  const std::scoped_lock lock(state_->mutex);
  AttentionCall call{.queries = queries, .out = out, .stream = stream, .workspace = workspace};
  call.query_heads = ops::check_queries(call, state_->options);
  state_->run(call, counts);
}

void KvCache::append_and_attend(const TensorView& queries, const TensorView& keys, const TensorView& values,
                                const TensorView& out, Integers counts, Stream stream, Workspace workspace) {
  const std::scoped_lock lock(state_->mutex);
  AttentionCall call{.queries = queries,
                     .keys = keys,
                     .values = values,
                     .out = out,
                     .stream = stream,
                     .workspace = workspace};
  call.query_heads = ops::check_queries(call, state_->options);
  ops::check_keys(call, state_->options);
  state_->run(call, counts);
}

std::size_t KvCache::workspace_bytes(int query_heads) const {
  const std::scoped_lock lock(state_->mutex);
  const KvCacheOptions& options = state_->options;
  check_range("query_heads", query_heads, 1);
  return ops::attention_workspace_bytes(options.device, query_heads, options.head_size, options.sequences);
}

void KvCache::reserve(std::int32_t length, Stream stream) {
  const std::scoped_lock lock(state_->mutex);
  check_range("length", length, 0, ops::kMaxCacheLength);
  state_->check_not_capturing("reserve", stream);
  state_->reserve(length, stream);
}

void KvCache::advance(std::int32_t tokens, Stream stream) {
  const std::scoped_lock lock(state_->mutex);
  check_range("tokens", tokens, 1, ops::kMaxCacheLength / state_->options.sequences);
  state_->check_not_capturing("advance", stream);
  state_->advance(tokens, stream);
}

void KvCache::select(Integers indices) {
  const std::scoped_lock lock(state_->mutex);
  int& sequences = state_->options.sequences;
  check_range("the number of indices", std::ssize(indices), 1, ops::kMaxCacheSequences);
  if (state_->captured && std::ssize(indices) != sequences) {
    fail("indices: expected ", sequences, " after a capture, found ", indices.size());
  }
  for (const std::int32_t index : indices) check_range("indices", index, 0, sequences - 1);
  state_->book.select(indices);
  sequences = static_cast<int>(indices.size());
}

void KvCache::crop(Integers lengths) {
  const std::scoped_lock lock(state_->mutex);
  ops::check_per_sequence("lengths", lengths, state_->options.sequences);
  for (std::size_t s = 0; s < lengths.size(); ++s) {
    if (lengths[s] > 0 && !state_->book.reaches(s, lengths[s], state_->options.window))
      fail("lengths: the window of sequence ", s, " has given back the pages that ", lengths[s],
           " tokens would need");
  }
  state_->book.crop(lengths);
}

void KvCache::dequantize(int sequence, const TensorView& keys, const TensorView& values,
                         Stream stream) const {
  const std::scoped_lock lock(state_->mutex);
  const KvCacheOptions& options = state_->options;
  check_range("sequence", sequence, 0, options.sequences - 1);
  const std::int32_t length = state_->book.lengths()[sequence];
  const std::int64_t size = options.head_size;
  ops::check_tensor("keys", keys, {length, options.kv_heads * size}, DType::float32, Device::cpu());
  ops::check_tensor("values", values, {length, options.kv_heads * size}, DType::float32, Device::cpu());
  state_->check_not_capturing("dequantize", stream);
  if (length == 0) return;

  const std::vector<std::int32_t>& pages = state_->book.pages_of(sequence);
  cache::PagePool host(Device::cpu(), state_->pool.page_bytes());
  host.grow(std::ssize(pages), {});
  Runtime& runtime = Runtime::of(options.device);
  const std::int64_t gone = std::ranges::count(pages, cache::kNoPage);
  for (std::int64_t i = gone; i < std::ssize(pages); ++i)
    runtime.copy(host.address(i), state_->pool.address(pages[i]), host.page_bytes(), stream);
  runtime.synchronize(stream);
  std::vector<std::int32_t> table(ceil_div(length, kPageTokens));
  std::iota(table.begin(), table.end(), 0);
  AttentionCall call{.page_table = TensorView(table.data(), DType::int32, {1, std::ssize(table)}),
                     .lengths = TensorView(&length, DType::int32, {1})};
  describe(options, host, call);
  call.rope_frequencies = {
      options.rope_frequencies.data(), DType::float32, {std::ssize(options.rope_frequencies)}};
  const std::int64_t skipped = gone * kPageTokens * size;
  for (int head = 0; head < options.kv_heads; ++head) {
    const reference::StoredHead stored =
        reference::stored_head(call, options.dtype, 0, head, static_cast<int>(gone * kPageTokens));
    for (std::int64_t i = 0; i < length * size; ++i) {
      const std::int64_t index = (i / size * options.kv_heads + head) * size + i % size;
      static_cast<float*>(keys.data)[index] = i < skipped ? 0 : static_cast<float>(stored.keys[i - skipped]);
      static_cast<float*>(values.data)[index] =
          i < skipped ? 0 : static_cast<float>(stored.values[i - skipped]);
    }
  }
}

std::vector<std::int32_t> KvCache::lengths() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->book.lengths();
}

KvCacheOptions KvCache::options() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->options;
}

std::size_t KvCache::bytes() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->bytes();
}

}  // namespace halfbyte
