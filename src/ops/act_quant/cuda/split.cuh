// What all rows share in a split of a quantizer's columns, kept in shared memory: 32 ranks of the down
// projection, and the divisors of the smoothing.
#pragma once

#include "device/cuda/ptx/cp_async.cuh"
#include "ops/act_quant/cuda/quantizer.cuh"

namespace halfbyte::cuda::act_quant {

inline constexpr int kSplitRanks = 32;

/// Copies eight 16-bit values to shared memory; in the thread's current cp.async group where they are
/// aligned.
__device__ inline void copy_eight(uint4* to, const Matrix& matrix, std::int64_t row, int column) {
  if (matrix.aligned) {
    const int bytes = 2 * max(min(matrix.width - column, 8), 0);
    const auto* from = static_cast<const std::uint16_t*>(matrix.data) + row * matrix.stride;
    ptx::cp_async(to, from + (bytes > 0 ? column : 0), bytes);
  } else {
    *to = load_one<uint4>(matrix, row, column);
  }
}

// `fill` is called by `threads` threads, which then wait for their copies and for each other.

template <int kColumns>
class DownSplit {
 public:
  __device__ void fill(const Projection& projection, int first_rank, int first_column, int thread,
                       int threads) {
#pragma unroll 1
    for (unsigned i = thread; first_rank < projection.rank && i < kSplitRanks * kVectors; i += threads) {
      const int rank = i / kVectors;
      const int column = i % kVectors * 8;
      copy_eight(&rows_[rank][column / 8], projection.down, min(first_rank + rank, projection.rank - 1),
                 first_column + column);
    }
  }

  /// `column` is within the split.
  __device__ uint4 at(int rank, unsigned column) const { return rows_[rank][column / 8]; }

  /// For TMA to fill.
  __device__ uint4* row(int rank) { return rows_[rank]; }

 private:
  static constexpr int kVectors = kColumns / 8;

  /// Eight lanes read four vectors of two neighbouring ranks, which the padding puts in different banks.
  uint4 rows_[kSplitRanks][kVectors + 4];
};

template <int kColumns>
class SmoothSplit {
 public:
  __device__ void fill(const Matrix& smooth, int first_column, int thread, int threads) {
#pragma unroll 2
    for (int i = thread; i < kColumns; i += threads) {
      const int column = first_column + i;
      const Divisor divisor(column < smooth.width ? static_cast<const float*>(smooth.data)[column] : 1);
      high_[i / 8].at[i % 8] = divisor.high;
      low_[i / 8].at[i % 8] = divisor.low;
    }
  }

  /// `column` is within the split, or within a matrix in which splits start on multiples of their width.
  __device__ EightDivisors at(unsigned column) const {
    const Vector<float, 8> high = high_[column % kColumns / 8];
    const Vector<float, 8> low = low_[column % kColumns / 8];
    EightDivisors divisors;
#pragma unroll
    for (int i = 0; i < 8; ++i) divisors[i] = {high.at[i], low.at[i]};
    return divisors;
  }

 private:
  Vector<float, 8> high_[kColumns / 8];
  Vector<float, 8> low_[kColumns / 8];
};

template <int kColumns>
struct Split {
  DownSplit<kColumns> down;
  SmoothSplit<kColumns> smooth;
};

}  // namespace halfbyte::cuda::act_quant
