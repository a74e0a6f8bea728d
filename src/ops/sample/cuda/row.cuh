// Passes of one team over one row of logits, in which a NaN counts as minus infinity.
#pragma once

#include <cstdint>

#include "device/cuda/numeric.cuh"
#include "device/cuda/sort_key.cuh"
#include "device/cuda/warp_scan.cuh"
#include "ops/sample/cuda/row_team.cuh"

namespace halfbyte::cuda {

class LogitRow {
 public:
  __device__ LogitRow(RowTeam& team, const float* logits, int size)
      : team_(team), logits_(logits), size_(size) {}

  __device__ float operator[](int index) const { return logits_[index]; }

  /// `score(logit, index)` gives each entry's score.
  template <class Score>
  __device__ Candidate best(Score score) const {
    Candidate found;
    for_each([&](float logit, int index) { found = found.better({score(logit, index), index}); });
    return team_.best(found);
  }

  template <class Term>
  __device__ float sum(Term term) const {
    float total = 0;
    for_each([&](float logit, int) { total += term(logit); });
    return team_.sum(total);
  }

  /// `rank` is from 1 to the size. Each pass settles eight more bits of the answer's key. The team
  /// must meet again before it ends.
  __device__ float largest(int rank) const {
    constexpr int kBins = 256;
    __shared__ int counts[kBins];
    std::uint32_t prefix = 0;
    for (int shift = 24; shift >= 0; shift -= 8) {
      RowTeam::meet();
      for (int bin = threadIdx.x; bin < kBins; bin += blockDim.x) counts[bin] = 0;
      __syncthreads();
      for_each([&](float logit, int) {
        const std::uint32_t key = sort_key(logit) >> shift;
        if (key / kBins == prefix) atomicAdd(&counts[key % kBins], 1);
      });
      RowTeam::meet();
      // Each warp finds the bin for itself, 32 bins at a time from the top.
      for (int top = kBins - 1;; top -= kWarpThreads) {
        int count = 0;
#pragma unroll 8
        for (int block = 0; block < RowTeam::blocks(); ++block)
          count += *RowTeam::in_block(counts + top - lane_index(), block);
        const int reached = warp_inclusive_sum(count);
        const int lane = __ffs(__ballot_sync(kAllLanes, reached >= rank)) - 1;
        rank -= lane < 0 ? __shfl_sync(kAllLanes, reached, kWarpThreads - 1)
                         : __shfl_sync(kAllLanes, reached - count, lane);
        if (lane >= 0) {
          prefix = prefix * kBins + top - lane;
          break;
        }
      }
    }
    return from_sort_key(prefix);
  }

  /// Calls `function(logit, index)` for the calling thread's share.
  template <class Function>
  __device__ void for_each(Function function) const {
    constexpr int kBatch = 8;
    const auto visit = [&](float logit, int index) { function(fmaxf(logit, -INFINITY), index); };
    const int vectors = reinterpret_cast<std::uintptr_t>(logits_) % 16 == 0 ? size_ / 4 : 0;
#pragma unroll 1
    for (int first = RowTeam::thread(); first < vectors; first += kBatch * RowTeam::threads()) {
      float4 batch[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        batch[i] = reinterpret_cast<const float4*>(logits_)[min(first + i * RowTeam::threads(), vectors - 1)];
        // Code that runs once costs the time to fetch it, so this stays a loop and the registers move
        // instead.
#pragma unroll 1
      for (int at = first; at < min(first + kBatch * RowTeam::threads(), vectors); at += RowTeam::threads()) {
        visit(batch[0].x, 4 * at);
        visit(batch[0].y, 4 * at + 1);
        visit(batch[0].z, 4 * at + 2);
        visit(batch[0].w, 4 * at + 3);
#pragma unroll
        for (int i = 1; i < kBatch; ++i) batch[i - 1] = batch[i];
      }
    }
#pragma unroll 2
    for (int i = 4 * vectors + RowTeam::thread(); i < size_; i += RowTeam::threads()) visit(logits_[i], i);
  }

 private:
  RowTeam& team_;
  const float* logits_;
  int size_;
};

}  // namespace halfbyte::cuda
