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

std::int64_t max_pages(const models::NetworkInfo& info, const ModelOptions& options) {
  if (options.max_cache_tokens == 0) return cache::PagePool::kMostPages;
  return std::min((options.max_cache_tokens - 1) / info.page.tokens + 1, cache::PagePool::kMostPages);
}

cache::CacheLimits cache_limits(const models::Network& network, const ModelOptions& options) {
  const models::NetworkInfo& info = network.info();
  const std::size_t free = Runtime::of(info.device).free_bytes();
  cache::CacheLimits limits{.max_pages = max_pages(info, options), .spare_bytes = free / 5};
  if (options.max_cache_tokens == 0) {
    // Prefixes that may never come again should not take over a machine that the caller has other uses for.
    limits.max_idle_pages =
        static_cast<std::int64_t>(std::min(4 * info.weight_bytes, free / 4) / info.page.bytes);
  }
  if (uses_gpu(info.device)) {
    // The largest step's buffers, twice since the old ones outlast a growth; and room for graphs and kernels.
    constexpr std::size_t kDriverBytes = std::size_t{256} << 20;
    constexpr int kLogitCopies = 3;  // As made, as adjusted, and those that wait for masks.
    const SchedulerOptions steps = scheduler_options(network, options);
    const std::int64_t rows = most_logit_rows(network, options);
    const std::int64_t tokens = std::min<std::int64_t>(steps.step_tokens, 65536) + steps.max_batch;
    const std::size_t buffers = network.scratch_bytes({tokens, steps.max_batch, rows}) +
                                kLogitCopies * rows * info.vocabulary_size * sizeof(float);
    limits.spare_bytes = std::min(limits.spare_bytes, 2 * buffers + kDriverBytes);
  }
  return limits;
}

OutOfMemoryError cache_too_small(const models::NetworkInfo& info, std::int64_t tokens) {
  return OutOfMemoryError(concat("out of memory on ", to_string(info.device), ": a request of ", tokens,
                                 " tokens needs ",
                                 ceil_div(info.page.pages_for(tokens) * info.page.bytes, 1000000U),
                                 " MB of cache, more than is free or max_cache_tokens allows"));
}

}  // namespace halfbyte::engine
