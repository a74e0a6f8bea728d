#include "engine/limits.h"

#include <algorithm>

#include "core/arithmetic.h"
#include "core/check.h"
#include "engine/requests.h"

namespace halfbyte::engine {

SchedulerOptions scheduler_options(const models::Network& network, const ModelOptions& options) {
  constexpr int kMostSequences = 32768;  // With their splits, they fit an axis of a GPU's grid.
  const Device device = network.info().device;
  return {.max_batch = std::min(options.max_batch, kMostSequences),
          .step_tokens = prefill_chunk({.device = device, .prefill_chunk = options.prefill_chunk}),
          .pads = uses_gpu(device)};
}

std::int64_t most_logit_rows(const models::Network& network, const ModelOptions& options) {
  return scheduler_options(network, options).max_batch + Scheduler::kMaxScoredRows;
}

std::int64_t longest_sequence(const models::NetworkInfo& info, const ModelOptions& options) {
  if (options.max_cache_tokens == 0 || options.max_cache_tokens >= info.max_context) return info.max_context;
  return std::min(info.max_context, info.cache.pages_for(options.max_cache_tokens) * info.cache.page_tokens);
}

cache::ByKind<cache::CacheLimits> cache_limits(const models::Network& network, const ModelOptions& options) {
  const models::NetworkInfo& info = network.info();
  const std::size_t free = Runtime::of(info.device).free_bytes();
  std::size_t spare_bytes = free / 5;
  if (uses_gpu(info.device)) {
    // The largest step's buffers, twice since the old ones outlast a growth; and room for graphs and kernels.
    constexpr std::size_t kDriverBytes = std::size_t{256} << 20;
    constexpr int kLogitCopies = 3;  // As made, as adjusted, and those that wait for masks.
    const SchedulerOptions steps = scheduler_options(network, options);
    const std::int64_t rows = most_logit_rows(network, options);
    const std::int64_t tokens = std::min<std::int64_t>(steps.step_tokens, 65536) + steps.max_batch;
    const std::size_t buffers = network.scratch_bytes({tokens, steps.max_batch, rows}) +
                                kLogitCopies * rows * info.vocabulary_size * sizeof(float);
    spare_bytes = std::min(spare_bytes, 2 * buffers + kDriverBytes);
  }
  // Prefixes that may never come again should not take over a machine that the caller has other uses for.
  const cache::ByKind<std::size_t>& bytes = info.cache.bytes;
  const std::size_t token_bytes = bytes[cache::kWhole] + bytes[cache::kWindowed];
  const std::size_t idle_bytes =
      std::min(4 * info.weight_bytes, free / 4) / (token_bytes > 0 && bytes[cache::kState] > 0 ? 2 : 1);
  const auto idle_within = [&](std::size_t page_bytes) {
    return cache::CacheLimits{
        .max_idle_pages = static_cast<std::int64_t>(idle_bytes / std::max<std::size_t>(page_bytes, 1)),
        .spare_bytes = spare_bytes};
  };
  cache::CacheLimits tokens = idle_within(token_bytes);
  if (options.max_cache_tokens != 0)
    tokens = {.max_pages = (options.max_cache_tokens - 1) / info.cache.page_tokens + 1,
              .spare_bytes = spare_bytes};
  return {tokens, tokens, idle_within(bytes[cache::kState])};
}

OutOfMemoryError cache_too_small(const models::NetworkInfo& info, std::int64_t tokens) {
  return OutOfMemoryError(concat("out of memory on ", to_string(info.device), ": a request of ", tokens,
                                 " tokens needs ", ceil_div(info.cache.bytes_for(tokens), 1000000U),
                                 " MB of cache, more than is free or max_cache_tokens allows"));
}

}  // namespace halfbyte::engine
