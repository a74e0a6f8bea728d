// The work list of an attention call on a GPU.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "ops/attention/attention.h"

namespace halfbyte::ops {

/// What a plan depends on, beside the sequences.
struct AttentionShape {
  int query_heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  bool batch_invariant = false;
  int window = 0;
  bool hopper = false;  ///< As `GpuInfo::hopper_kernels`.

  friend bool operator==(const AttentionShape&, const AttentionShape&) = default;
};

/// Appends the tasks of a call, whose starts and lengths are given here on the host. No task is without work,
/// and the longest come first if the sequences of one token do, by falling length.
///
/// With `graph_pages`, the width of the page table, the counts are rounded instead: they then change rarely
/// while the sequences grow, so that a graph can be replayed with a new list.
AttentionPlan plan_attention(const AttentionShape& shape, std::span<const std::int32_t> token_starts,
                             std::span<const std::int32_t> lengths, int graph_pages, int multiprocessors,
                             std::vector<AttentionTask>& tasks);

}  // namespace halfbyte::ops
