#pragma once

#include "ops/act_quant/cuda/values.cuh"

namespace halfbyte::cuda::act_quant {

/// Adds the parts of a down projection. The first `blocks` blocks of a one-dimensional grid share the work.
/// A thread has `kBatch` parts on their way at a time.
template <class T, int kBatch = 8>
__device__ void sum_ranks(const RankSum& sum, int rows, int blocks) {
  const int ranks = padded_rank(sum.rank);
  const std::int64_t threads = std::int64_t{blocks} * blockDim.x;
  for (auto i = std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < std::int64_t{rows} * ranks;
       i += threads) {
    const std::int64_t row = static_cast<unsigned>(i / 16) / (ranks / 16U);  // A 64-bit division is slow.
    const int rank = i - row * ranks;
    float total = 0;
    if (rank < sum.rank) {
      const float* part = sum.parts + row * sum.pitch + rank;
      const std::int64_t stride = std::int64_t{rows} * sum.pitch;
#pragma unroll 1
      for (int left = sum.splits; left > 0; left -= kBatch) {
        float batch[kBatch];
#pragma unroll
        for (int b = 0; b < kBatch; ++b, part += stride) batch[b] = b < left ? *part : 0;
#pragma unroll
        for (const float value : batch) total += value;
      }
      if (sum.sums != nullptr) sum.sums[row * sum.rank + rank] = total;
    }
    if (sum.operand != nullptr)
      static_cast<T*>(sum.operand)[i] = T(total * sum.scales[rank / LowRank::kRanksPerScale]);
  }
}

}  // namespace halfbyte::cuda::act_quant
