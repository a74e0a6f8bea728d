// The work of both prompt kernels.
//
// A tile's rows are (token, query head) pairs of one key head, so a page that is loaded once serves every
// head that shares it. Keys come in blocks that are aligned to positions, and a masked key changes nothing;
// so a row's bits do not depend on which other rows are in the call.
#pragma once

#include "device/cuda/divisor.h"
#include "ops/attention/cuda/scores.cuh"
#include "ops/attention/cuda/splits.h"

namespace halfbyte::cuda {

struct PromptArguments : AttentionArguments {
  const AttentionTask* tasks = nullptr;
  int sequence_tiles = 0;  ///< Without a list, for each sequence.
  int tiles = 0;           ///< Of all sequences and key heads.
  Divisor by_group{group()};
  Divisor by_heads{kv_heads};
  Divisor by_sequences{sequences};

  PromptArguments(const AttentionLaunch& call, int max_new_tokens, int tile_rows)
      : AttentionArguments(call.arguments) {
    if (call.tasks != nullptr) {
      tasks = call.tasks + call.plan.decode_tasks + call.plan.merge_tasks;
      tiles = call.plan.prompt_tasks * kv_heads;
    } else {
      sequence_tiles = ceil_div(max_new_tokens * group(), tile_rows);
      tiles = sequence_tiles * sequences * kv_heads;
    }
  }

  /// The last tiles of a sequence, which see the most keys, come first.
  __device__ AttentionTask task(int tile) const {
    const int index = tile / by_heads;
    if (tasks != nullptr) return tasks[index];
    return {index % by_sequences, sequence_tiles - 1 - index / by_sequences};
  }
};

struct RowPlace {
  int token;
  int head;
  int position;

  /// That of another lane.
  __device__ RowPlace of_lane(int lane) const {
    return {__shfl_sync(kAllLanes, token, lane), __shfl_sync(kAllLanes, head, lane),
            __shfl_sync(kAllLanes, position, lane)};
  }
};

class PromptTile {
 public:
  __device__ PromptTile(const PromptArguments& arguments, int index, int tile_rows)
      : group_(arguments.by_group) {
    const AttentionTask task = arguments.task(index);
    sequence = task.sequence;
    kv_head = index % arguments.by_heads;
    length = arguments.lengths[sequence];
    first_token_ = arguments.token_starts[sequence];
    const int tokens = arguments.token_starts[sequence + 1] - first_token_;
    first_position_ = length - tokens;
    first_row_ = task.part * tile_rows;
    rows = min(tokens * group_.value() - first_row_, tile_rows);
    first_page = first_seen_page(place(0).position, arguments.window);
    end_page = place(rows - 1).position / kPageTokens + 1;
  }

  /// Rows beyond the last repeat it.
  __device__ RowPlace place(int row) const {
    row = first_row_ + max(min(row, rows - 1), 0);
    return {first_token_ + row / group_, kv_head * group_.value() + row % group_,
            first_position_ + row / group_};
  }

  int sequence;
  int kv_head;
  int length;
  int rows;  ///< None or fewer in a tile past its sequence's end.

  // The pages of which some row sees anything.
  int first_page;
  int end_page;

 private:
  const Divisor& group_;
  int first_token_;
  int first_position_;
  int first_row_;
};

template <class T, int kHeadSize>
__device__ T* output_row(const AttentionArguments& arguments, const RowPlace& at) {
  return static_cast<T*>(arguments.out) +
         (std::int64_t{at.token} * arguments.query_heads + at.head) * kHeadSize;
}

/// A warp calls `function(row, its place, its query)` for `kRows` rows from `first_row`. The queries are
/// normalized and rotated.
template <class T, int kHeadSize, int kRows, class Function>
__device__ __forceinline__ void for_each_query(const AttentionArguments& arguments, const PromptTile& tile,
                                               int first_row, Function function) {
  using Fragment = HeadFragment<kHeadSize>;
  constexpr int kInFlight = 16 / Fragment::kPairs;
  const Rotary<kHeadSize> rotary(arguments, tile.sequence);
  const RowPlace own = tile.place(first_row + lane_index() % kRows);
  Fragment turns;
  int position = -1;
#pragma unroll 1
  for (int first = 0; first < kRows; first += kInFlight) {
    Fragment queries[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const RowPlace at = own.of_lane(first + i);
      queries[i] = Fragment::template load<T>(arguments.queries, at.token, at.head);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const RowPlace at = own.of_lane(first + i);
      if (at.position != position) turns = rotary.query_turns(arguments, position = at.position);
      queries[i].normalize(arguments.queries, arguments.norm_epsilon);
      queries[i].turn(turns);
      function(first_row + first + i, at, queries[i]);
    }
  }
}

}  // namespace halfbyte::cuda
