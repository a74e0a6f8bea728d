// The token tiles of a grouped GEMM, numbered without gaps so that persistent blocks get equal shares.
#pragma once

#include "device/cuda/tile_scheduler.h"
#include "device/cuda/warp_scan.cuh"

namespace halfbyte::cuda {

/// One warp's walk through the matrices, a lane to each. It never goes back.
template <int kTileTokens>
class GroupedTiles {
 public:
  /// Called by a whole warp, with a number no less than the last. Past the last tile, there are no tokens.
  __device__ TokenTile tile(const RowGroups& groups, int tokens, int number) {
    for (; first_matrix_ < groups.matrices; first_matrix_ += kWarpThreads) {
      const auto start = [&](int matrix) {
        return min(max(groups.row_starts[min(matrix, groups.matrices)], 0), tokens);
      };
      const int first = start(first_matrix_ + lane_index());
      const int end = start(first_matrix_ + lane_index() + 1);
      const int own = ceil_div(max(end - first, 0), kTileTokens);
      const int after = earlier_tiles_ + warp_inclusive_sum(own);
      const int lane = __popc(__ballot_sync(kAllLanes, after <= number));
      if (lane < kWarpThreads) {
        return {first_matrix_ + lane,
                __shfl_sync(kAllLanes, first + (number - after + own) * kTileTokens, lane),
                __shfl_sync(kAllLanes, end, lane)};
      }
      earlier_tiles_ = __shfl_sync(kAllLanes, after, kWarpThreads - 1);
    }
    return {};
  }

 private:
  int first_matrix_ = 0;
  int earlier_tiles_ = 0;  ///< Of the matrices before that one.
};

}  // namespace halfbyte::cuda
