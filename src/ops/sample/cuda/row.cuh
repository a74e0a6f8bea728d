// Passes of one block over one row of logits, in which a NaN counts as minus infinity.
#pragma once

#include <cstddef>
#include <cstdint>

#include "device/cuda/numeric.cuh"
#include "device/cuda/sort_key.cuh"
#include "device/cuda/warp_scan.cuh"

namespace halfbyte::cuda {

inline constexpr int kRowThreads = kWarpThreads * kWarpThreads;

struct Candidate {
  float score = -INFINITY;
  int index = INT32_MAX;

  __device__ Candidate better(Candidate other) const {
    return other.score > score || (other.score == score && other.index < index) ? other : *this;
  }
};

__device__ inline float exchange(float value, int distance) {
  return __shfl_xor_sync(kAllLanes, value, distance);
}
__device__ inline Candidate exchange(Candidate value, int distance) {
  return {exchange(value.score, distance), __shfl_xor_sync(kAllLanes, value.index, distance)};
}

/// In a fixed order. Every thread gets the result.
template <class Value, class Combine>
__device__ inline Value block_reduce(Value value, Combine combine) {
  __shared__ alignas(Value) std::byte memory[kWarpThreads * sizeof(Value)];
  auto* warp_results = reinterpret_cast<Value*>(memory);
  const auto across_warp = [&] {
#pragma unroll
    for (int distance = kWarpThreads / 2; distance > 0; distance /= 2)
      value = combine(value, exchange(value, distance));
  };
  across_warp();
  __syncthreads();
  if (lane_index() == 0) warp_results[threadIdx.x / kWarpThreads] = value;
  __syncthreads();
  value = warp_results[lane_index()];
  across_warp();
  return value;
}

__device__ inline Candidate block_best(Candidate own) {
  return block_reduce(own, [](Candidate a, Candidate b) { return a.better(b); });
}

class LogitRow {
 public:
  __device__ LogitRow(const float* logits, int size) : logits_(logits), size_(size) {}

  __device__ float operator[](int index) const { return logits_[index]; }

  /// `score(logit, index)` gives each entry's score.
  template <class Score>
  __device__ Candidate best(Score score) const {
    Candidate found;
    for_each([&](float logit, int index) { found = found.better({score(logit, index), index}); });
    return block_best(found);
  }

  template <class Term>
  __device__ float sum(Term term) const {
    float total = 0;
    for_each([&](float logit, int) { total += term(logit); });
    return block_reduce(total, [](float a, float b) { return a + b; });
  }

  /// `rank` is from 1 to the size. Each pass settles eight more bits of the answer's key.
  __device__ float largest(int rank) const {
    constexpr int kBins = 256;
    __shared__ int counts[kBins];
    std::uint32_t prefix = 0;
    for (int shift = 24; shift >= 0; shift -= 8) {
      __syncthreads();
      if (threadIdx.x < kBins) counts[threadIdx.x] = 0;
      __syncthreads();
      for_each([&](float logit, int) {
        const std::uint32_t key = sort_key(logit) >> shift;
        if (key / kBins == prefix) atomicAdd(&counts[key % kBins], 1);
      });
      __syncthreads();
      // Each warp finds the bin for itself, 32 bins at a time from the top.
      for (int top = kBins - 1;; top -= kWarpThreads) {
        const int count = counts[top - lane_index()];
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
    const auto visit = [&](float logit, int index) { function(fmaxf(logit, -INFINITY), index); };
    const int vectors = reinterpret_cast<std::uintptr_t>(logits_) % 16 == 0 ? size_ / 4 : 0;
#pragma unroll 4
    for (int i = threadIdx.x; i < vectors; i += kRowThreads) {
      const float4 four = reinterpret_cast<const float4*>(logits_)[i];
      visit(four.x, 4 * i);
      visit(four.y, 4 * i + 1);
      visit(four.z, 4 * i + 2);
      visit(four.w, 4 * i + 3);
    }
#pragma unroll 4
    for (int i = 4 * vectors + threadIdx.x; i < size_; i += kRowThreads) visit(logits_[i], i);
  }

 private:
  const float* logits_;
  int size_;
};

}  // namespace halfbyte::cuda
