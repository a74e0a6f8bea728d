// What all rows share in a slice of a quantizer's columns, kept in shared memory: 32 ranks of the down
// projection, and the divisors of the smoothing.
#pragma once

#include "cuda/ptx/cp_async.cuh"
#include "cuda/scaled/quantizer.cuh"

namespace halfbyte::cuda::scaled {

inline constexpr int kSliceRanks = 32;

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

/// Columns are those of the whole matrix. A slice starts on a multiple of its width.
template <int kColumns>
class Slice {
 public:
  /// Called by `threads` threads, which then wait for their copies and for each other.
  __device__ void fill_down(const Projection& projection, int first_rank, int first_column, int thread,
                            int threads) {
#pragma unroll 1
    for (int i = thread; first_rank < projection.rank && i < kSliceRanks * kVectors; i += threads) {
      const int rank = i / kVectors;
      const int column = first_column + i % kVectors * 8;
      copy_eight(down_ + place(rank, column), projection.down, min(first_rank + rank, projection.rank - 1),
                 column);
    }
  }

  /// Likewise.
  __device__ void fill_smooth(const Matrix& smooth, int first_column, int thread, int threads) {
#pragma unroll 2
    for (int i = thread; i < kColumns; i += threads) {
      const int column = first_column + i;
      const Divisor divisor(column < smooth.width ? static_cast<const float*>(smooth.data)[column] : 1);
      smooth_[i / 8].at[i % 8] = divisor.value;
      reciprocals_[i / 8].at[i % 8] = divisor.reciprocal;
    }
  }

  __device__ uint4 down(int rank, int column) const { return down_[place(rank, column)]; }

  __device__ EightDivisors smooth(int column) const {
    const Vector<float, 8> values = smooth_[vector_of(column)];
    const Vector<float, 8> reciprocals = reciprocals_[vector_of(column)];
    return {bit_cast<Eight>(values), bit_cast<Eight>(reciprocals)};
  }

 private:
  static constexpr int kVectors = kColumns / 8;

  static __device__ unsigned vector_of(unsigned column) { return column / 8 % kVectors; }

  /// Eight lanes read four vectors of two neighbouring ranks, which this puts in different banks.
  static __device__ unsigned place(unsigned rank, int column) {
    return rank * kVectors + (vector_of(column) ^ rank % 2 * 4);
  }

  uint4 down_[kSliceRanks * kVectors];
  Vector<float, 8> smooth_[kVectors];
  Vector<float, 8> reciprocals_[kVectors];
};

}  // namespace halfbyte::cuda::scaled
