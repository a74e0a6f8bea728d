// Checks and times attention: one decode step, which rotates, appends and attends; or whole prompts, whose
// queries are rotated and whose keys are in the cache.
#pragma once

#include <cstddef>
#include <cstdint>

#include "bench/native/timing.h"

namespace halfbyte::bench {

struct AttentionProblem {
  int sequences = 1;
  int context = 1;  ///< Tokens of each sequence, the new one included.
  int query_heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  int bits = 16;  ///< Of keys and values, as in PageLayout.
  DType dtype = DType::float16;
  float key_bias = 0;  ///< Added to four channels of every key head, from fast-turning to slow ones.
  bool prompt = false;
};

/// The error is against the reference on the same stored bytes.
struct AttentionMeasurement : Measurement {
  std::size_t cache_bytes = 0;  ///< Of one copy.
  std::size_t copies = 0;
};

/// Steps through enough copies of a random cache to pass `rotation_bytes`. Throws an Error instead of timing
/// a wrong result.
AttentionMeasurement measure_attention(Device device, const AttentionProblem& problem,
                                       std::size_t rotation_bytes);

}  // namespace halfbyte::bench
