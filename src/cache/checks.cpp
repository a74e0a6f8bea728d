#include "cache/checks.h"

#include <cmath>
#include <numeric>

#include "core/check_number.h"
#include "core/runtime.h"
#include "core/tensor_checks.h"

namespace halfbyte::ops {
namespace {

constexpr std::int64_t kMaxHeads = 65535;

void check_bits(std::string_view name, int bits, DType dtype) {
  if (bits == 4 || bits == 8 || bits == 8 * size_of(dtype)) return;
  fail(name, ": expected 4, 8 or ", 8 * size_of(dtype), " with ", to_string(dtype), ", found ", bits);
}

}  // namespace

KvCacheOptions checked(const KvCacheOptions& options) {
  Runtime::of(options.device);
  check_range("sequences", options.sequences, 1, kMaxCacheSequences);
  check_range("kv_heads", options.kv_heads, 1, kMaxHeads);
  check_head_size(options.device, options.head_size);
  check_activation_dtype("dtype", TensorView(nullptr, options.dtype, {0}), options.device);
  check_bits("key_bits", options.key_bits, options.dtype);
  check_bits("value_bits", options.value_bits, options.dtype);
  const std::vector<float>& frequencies = options.rope_frequencies;
  check_turned_pairs(options.device, options.head_size, std::ssize(frequencies));
  for (const float frequency : frequencies) {
    if (!std::isfinite(frequency)) fail("rope_frequencies: expected finite values, found ", frequency);
  }
  if (options.scale != 0) check_positive("scale", options.scale);
  check_range("window", options.window, 0);
  check_not_negative("soft_cap", options.soft_cap);
  for (const float sink : options.sinks) {
    if (!(sink < INFINITY)) fail("sinks: expected finite values or minus infinity, found ", sink);
  }
  return options;
}

void check_per_sequence(std::string_view name, KvCache::Integers values, int sequences) {
  if (std::ssize(values) != sequences) {
    fail(name, ": expected one for each of ", sequences, " sequences, found ", values.size());
  }
  for (const std::int32_t value : values) check_range(name, value, 0);
}

int check_queries(const AttentionCall& call, const KvCacheOptions& options) {
  check_matrix("queries", call.queries, {kAnySize, kAnySize}, options.dtype, options.device);
  const std::int64_t columns = call.queries.shape[1];
  const std::int64_t unit = std::int64_t{options.kv_heads} * options.head_size;
  if (columns == 0 || columns % unit != 0 || columns / options.head_size > kMaxHeads) {
    fail("queries: expected a multiple of ", options.kv_heads, " heads of ", options.head_size, ", found ",
         columns, " channels");
  }
  if (!options.sinks.empty() && std::ssize(options.sinks) != columns / options.head_size) {
    fail("queries: expected ", options.sinks.size(), " heads, one for each sink, found ",
         columns / options.head_size);
  }
  check_tensor("out", call.out, {call.queries.shape[0], columns}, options.dtype, options.device);
  return static_cast<int>(columns / options.head_size);
}

void check_keys(const AttentionCall& call, const KvCacheOptions& options) {
  const std::int64_t columns = std::int64_t{options.kv_heads} * options.head_size;
  const std::int64_t tokens = call.queries ? call.queries.shape[0] : kAnySize;
  check_matrix("keys", call.keys, {tokens, columns}, options.dtype, options.device);
  check_matrix("values", call.values, {call.keys.shape[0], columns}, options.dtype, options.device);
}

std::vector<std::int32_t> resolve_counts(KvCache::Integers counts, std::int64_t tokens, int sequences) {
  check_range("tokens", tokens, 0, kMaxCacheLength);
  if (counts.empty()) {
    if (tokens % sequences != 0) {
      fail("counts: expected some, since ", tokens, " tokens do not divide among ", sequences, " sequences");
    }
    std::vector<std::int32_t> equal(sequences, static_cast<std::int32_t>(tokens / sequences));
    return equal;
  }
  check_per_sequence("counts", counts, sequences);
  const std::int64_t sum = std::accumulate(counts.begin(), counts.end(), std::int64_t{0});
  if (sum != tokens) fail("counts: expected a sum of ", tokens, " tokens, found ", sum);
  return {counts.begin(), counts.end()};
}

}  // namespace halfbyte::ops
