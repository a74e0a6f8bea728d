#pragma once

#include "ops/attention/attention.h"
#include "ops/reference.h"

namespace halfbyte::reference {

/// Appends to the cache, if the call has keys. Returns nothing if it has no queries.
std::vector<double> attention(const AttentionCall& call);

/// The numbers that one head's pages stand for, each [length - first, head_size]. The keys are rotated.
struct StoredHead {
  std::vector<double> keys;
  std::vector<double> values;
  int first = 0;
};

/// Uses only the call's head size, turned pairs, pages, table and lengths. `dtype` is that of unquantized
/// pages.
StoredHead stored_head(const AttentionCall& call, DType dtype, std::int64_t sequence, int kv_head,
                       int first = 0);

}  // namespace halfbyte::reference
