// How attention is divided between blocks.
#pragma once

#include <algorithm>
#include <cstdint>

#include "ops/attention/kv_page.h"

namespace halfbyte::cuda {

/// The queries of one warp's tensor core operand.
inline constexpr int kQueryRows = 16;

/// A warp's registers hold the outputs of up to 256 channels, so several share a larger head.
HALFBYTE_HOST_DEVICE constexpr int channel_parts(int head_size) { return ceil_div(head_size, 256); }

/// The pairs of a token and a query head in one tile of a prompt kernel.
HALFBYTE_HOST_DEVICE constexpr int prompt_tile_rows(int head_size, bool hopper) {
  return (hopper ? 8 : 4) * kQueryRows / channel_parts(head_size);
}

/// Of a sequence of up to `pages` pages, for one query.
constexpr int most_seen_pages(int pages, int window) {
  return window == 0 ? pages : std::min(pages, window / kPageTokens + 2);
}

inline constexpr int kMaxSplits = 64;
inline constexpr int kMaxClusterSplits = 8;

/// The most partial results of one query head, for each multiprocessor.
inline constexpr int kSplitResultsPerSm = 4;

/// The blocks of the decode kernel for one run of one sequence's pages.
HALFBYTE_HOST_DEVICE constexpr int decode_head_blocks(int query_heads, int kv_heads) {
  return kv_heads * ceil_div(query_heads / kv_heads, kQueryRows);
}

/// So many decode blocks reach the memory's rate.
constexpr int resident_blocks(int multiprocessors) { return 2 * multiprocessors; }

/// `blocks` is their number without splitting, and `pages` the most that a sequence can have.
constexpr int choose_splits(int blocks, int pages, int multiprocessors) {
  const int resident = resident_blocks(multiprocessors);
  // Short runs take one block of each multiprocessor, so that the next layer can fetch its weights beside it.
  constexpr int kPagesWorthABlock = 4;
  const int wanted =
      std::max(multiprocessors / blocks, std::min(resident / blocks, pages / kPagesWorthABlock));
  return std::clamp(wanted, 1, std::min(kMaxSplits, pages));
}

/// On Hopper: the blocks of one cluster that had better take the place of `splits` blocks, or 0.
constexpr int cluster_splits(int splits, int pages) {
  constexpr int kMostBlockPages = 8;  // With more, the few blocks take longer than a merge kernel would.
  if (splits <= kMaxClusterSplits) return splits;
  return pages <= kMaxClusterSplits * kMostBlockPages ? kMaxClusterSplits : 0;
}

/// The most partial results of one query head, over all sequences.
constexpr std::int64_t most_split_results(std::int64_t sequences, int multiprocessors) {
  return std::min(sequences * kMaxSplits, std::int64_t{multiprocessors} * kSplitResultsPerSm);
}

/// Split s has the pages from `split_start(s)` up to `split_start(s + 1)`. The last one, which also appends,
/// has the fewest, but at least the last page.
HALFBYTE_HOST_DEVICE constexpr int split_start(int pages, int splits, int split) {
  const int start = ceil_div(split * pages, splits);
  return start < pages || split == splits ? start : pages - 1;
}

}  // namespace halfbyte::cuda
