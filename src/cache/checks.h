// The checks of KvCache's arguments. They all come before the cache changes.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "halfbyte/kv_cache.h"
#include "ops/attention/attention.h"

namespace halfbyte::ops {

/// Leaves the kernels room to round a length up in 32 bits.
inline constexpr std::int64_t kMaxCacheLength = std::int64_t{1} << 30;

/// A GPU's grid is no larger.
inline constexpr std::int64_t kMaxCacheSequences = 65535;

KvCacheOptions checked(const KvCacheOptions& options);

/// One value of at least 0 for each sequence.
void check_per_sequence(std::string_view name, KvCache::Integers values, int sequences);

/// Checks the queries and `out`, and returns the number of query heads.
int check_queries(const AttentionCall& call, const KvCacheOptions& options);

/// Checks the keys and values, against the queries if there are any.
void check_keys(const AttentionCall& call, const KvCacheOptions& options);

/// How many of `tokens` belong to each sequence.
std::vector<std::int32_t> resolve_counts(KvCache::Integers counts, std::int64_t tokens, int sequences);

}  // namespace halfbyte::ops
