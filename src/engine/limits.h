// How much of a device a model takes, from its options and the free memory.
#pragma once

#include <cstdint>

#include "engine/scheduler.h"
#include "halfbyte/error.h"
#include "models/network.h"

namespace halfbyte::engine {

SchedulerOptions scheduler_options(const models::Network& network, const ModelOptions& options);

/// Of one step, with those that waited for a mask.
std::int64_t most_logit_rows(const models::Network& network, const ModelOptions& options);

/// The longest sequence that the model and `max_cache_tokens` allow.
std::int64_t longest_sequence(const models::NetworkInfo& info, const ModelOptions& options);

cache::ByKind<cache::CacheLimits> cache_limits(const models::Network& network, const ModelOptions& options);

/// For a sequence that does not fit even alone.
OutOfMemoryError cache_too_small(const models::NetworkInfo& info, std::int64_t tokens);

}  // namespace halfbyte::engine
