// Cuts attention into work for the threads: first the new tokens, then tiles of queries.
#include "ops/attention/attention.h"
#include <algorithm>
#include <atomic>
#include <vector>

// What follows is compiled for one instruction set.
#include "ops/attention/cpu/append.h"
#include "ops/attention/cpu/attend.h"

namespace halfbyte::cpu {
namespace {

/// A page's first key decides how the others are stored, so one thread fills a page.
void append(const AttentionCall& call) {
  const auto* starts = static_cast<const std::int32_t*>(call.token_starts.data);
  const auto* lengths = static_cast<const std::int32_t*>(call.lengths.data);
  std::vector<TokenRun> runs;
  for (int s = 0; s < call.lengths.shape[0]; ++s) {
    for (int token = starts[s]; token < starts[s + 1];) {
      const int left = starts[s + 1] - token;
      const int count = std::min(left, kPageTokens - (lengths[s] - left) % kPageTokens);
      for (int h = 0; h < call.kv_heads; ++h) runs.push_back({s, h, token, count});
      token += count;
    }
  }
  const std::int64_t cycles = 8 * call.keys.elements() / std::ssize(runs);
  parallel_for(std::ssize(runs), cycles, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) append_run(call, runs[i]);
  });
}

void attend(const AttentionCall& call) {
  const auto* starts = static_cast<const std::int32_t*>(call.token_starts.data);
  const auto* lengths = static_cast<const std::int32_t*>(call.lengths.data);
  const auto sequences = static_cast<int>(call.lengths.shape[0]);

  // A large tile reads the cache least often, but every thread needs one.
  const int ratio = call.query_heads / call.kv_heads;
  const auto tile_queries = static_cast<int>(std::min<std::int64_t>(
      ceil_div(call.queries.shape[0] * call.query_heads, thread_count()), kMaxTileQueries));
  std::vector<QueryTile> tiles;
  std::int64_t cycles = 0;
  for (int s = 0; s < sequences; ++s) {
    const int queries = (starts[s + 1] - starts[s]) * ratio;
    // Later tokens see more keys, so they go first.
    for (int end = queries; end > 0; end -= tile_queries) {
      const int count = std::min(end, tile_queries);
      for (int h = 0; h < call.kv_heads; ++h) tiles.push_back({s, h, end - count, count});
      const int seen = call.window == 0 ? lengths[s] : std::min(lengths[s], call.window);
      cycles += std::int64_t{seen} * call.kv_heads * call.head_size * (count + 8) / 16;
    }
  }

  // Tiles differ in cost, so each thread takes the next one when it is free.
  std::atomic<std::size_t> next = 0;
  parallel_for(std::ssize(tiles), cycles / std::ssize(tiles), [&](std::int64_t, std::int64_t) {
    thread_local Scratch memory;
    auto* scratch = memory.get<float>(kAttendScratchFloats);
    for (std::size_t i = next++; i < tiles.size(); i = next++) attend_tile(call, tiles[i], scratch);
  });
}

}  // namespace

std::size_t HALFBYTE_ISA::attention_workspace_bytes(Device /*device*/, int /*query_heads*/, int /*head_size*/,
                                                    int /*sequences*/) {
  return 0;
}

/// Always batch invariant.
void HALFBYTE_ISA::attention(const AttentionCall& call) {
  if (call.keys) append(call);
  if (call.queries) attend(call);
}

}  // namespace halfbyte::cpu

HALFBYTE_END_SIMD
