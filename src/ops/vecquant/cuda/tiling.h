// `quantized_matmul` on a GPU, and how it is cut into blocks.
#pragma once

#include <cstdint>

#include "ops/vecquant/vecquant.h"

namespace halfbyte::cuda {

/// A block sums `kRows` rows of `out` over all of K. Its threads form `splits()` splits, which take the
/// stored rows in turn; within a split, each thread takes `kThreadColumns` columns.
struct VecquantTiling {
  static constexpr int kThreads = 256;
  static constexpr int kRows = 4;
  static constexpr int kThreadColumns = 8;

  int split_threads = kThreads;  ///< A power of two.
  std::int64_t row_tiles = 0;
  std::int64_t column_tiles = 0;

  HALFBYTE_HOST_DEVICE constexpr int splits() const { return kThreads / split_threads; }
  HALFBYTE_HOST_DEVICE constexpr int columns() const { return split_threads * kThreadColumns; }
};

/// The widest tiles that the matrix fills and that give most multiprocessors two blocks. A tile is never
/// narrower than a 32-byte sector of 8-bit codes.
constexpr VecquantTiling choose_tiling(const VecquantCall& call, int multiprocessors) {
  VecquantTiling tiling{.row_tiles = ceil_div(call.rows, VecquantTiling::kRows)};
  for (;; tiling.split_threads /= 2) {
    tiling.column_tiles = ceil_div(call.columns, tiling.columns());
    const bool enough = 2 * call.batch * tiling.row_tiles * tiling.column_tiles >= 3 * multiprocessors;
    if ((enough && 2 * call.columns > tiling.columns()) || tiling.columns() == 32) return tiling;
  }
}

}  // namespace halfbyte::cuda
