// The part of an `Expansion` that the Hopper GEMM's spare warps do while its tensor cores are busy.
//
// Warps claim chunks of the late tiles from one counter, and count the finished ones in a counter for each
// tile. No block depends on another being resident: before its warps wait for anything, they see to it that
// every chunk of its next task has been claimed, and a warp that has claimed a chunk finishes it at once.
#pragma once

#include "device/cuda/ptx/counters.cuh"
#include "device/cuda/ptx/cp_async.cuh"
#include "ops/gemm/cuda/w4a4_w8a8/expansion.cuh"

namespace halfbyte::cuda::act_quant {

class LateExpansion {
 public:
  __device__ explicit LateExpansion(const Expansion& expansion) : expansion_(expansion) {}

  /// Called by a whole warp in each round of tasks.
  template <class T>
  __device__ void prepare_next_round() {
    wanted_tiles_ = min(wanted_tiles_ + expansion_.plan.round_tiles, expansion_.plan.late_tiles);
#pragma unroll 1
    while (claimed_ < chunks_before(wanted_tiles_)) {
      const int chunk = __shfl_sync(kAllLanes, lane_index() == 0 ? atomicAdd(expansion_.counters, 1) : 0, 0);
      claimed_ = chunk + 1;
      if (chunk < chunks_before(expansion_.plan.late_tiles)) expand<T>(chunk);
    }
  }

  /// Called by the thread whose copies will read that tile.
  __device__ void wait_for(int channel_tile) const {
    const int tile = channel_tile - expansion_.plan.early_tiles;
    if (tile < 0 || tile >= expansion_.plan.late_tiles) return;
    ptx::acquire_count(expansion_.counters + 1 + tile, chunks_before(tile + 1) - chunks_before(tile));
    ptx::fence_proxy_async_global();
  }

 private:
  /// A chunk is a slab of so many channels. The warps have registers for a quarter of it.
  static constexpr int kChunkChannels = 16;
  static constexpr int kPieceChannels = 4;

  __device__ int first_channel() const { return expansion_.plan.early_tiles * kTileChannels; }

  __device__ int chunks_before(int late_tile) const {
    const int channels = min(late_tile * kTileChannels, expansion_.layout.rows - first_channel());
    return channels / kChunkChannels * expansion_.slabs();
  }

  template <class T>
  __device__ void expand(int chunk) const {
    const int first = first_channel() + chunk / expansion_.slabs() * kChunkChannels;
    const int slab = chunk % expansion_.slabs();
    prefetch(first + lane_index() / 2, slab);
#pragma unroll 1
    for (int channel = first; channel < first + kChunkChannels; channel += kPieceChannels) {
      if (expansion_.fp8) {
        WeightPiece<T, 2, kPieceChannels>(expansion_, channel, slab).store();
      } else {
        WeightPiece<T, 1, kPieceChannels>(expansion_, channel, slab).store();
      }
    }
    ptx::fence_proxy_async_global();
    __syncwarp();
    if (lane_index() == 0)
      ptx::red_release(expansion_.counters + 1 + (first - first_channel()) / kTileChannels);
  }

  /// Two lanes ask for the two halves of a channel's codes.
  __device__ void prefetch(int channel, int slab) const {
    const int row_bytes = expansion_.layout.columns / 2;
    const int byte = (2 * slab + lane_index() % 2) * (expansion_.slab_columns() / 4);
    if (byte < row_bytes)
      ptx::prefetch_l2(expansion_.codes + std::int64_t{stored_row(channel)} * row_bytes + byte);
  }

  const Expansion& expansion_;
  int wanted_tiles_ = 0;
  int claimed_ = 0;  ///< All chunks before this one have been claimed by some warp.
};

}  // namespace halfbyte::cuda::act_quant
