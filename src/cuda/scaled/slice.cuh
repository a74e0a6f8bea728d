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

// `fill` is called by `threads` threads, which then wait for their copies and for each other. `at` takes a
// column of the whole matrix, in which a slice starts on a multiple of its width.

template <int kColumns>
class DownSlice {
 public:
  __device__ void fill(const Projection& projection, int first_rank, int first_column, int thread,
                       int threads) {
#pragma unroll 1
    for (unsigned i = thread; first_rank < projection.rank && i < kSliceRanks * kVectors; i += threads) {
      const int rank = i / kVectors;
      const int column = i % kVectors * 8;
      copy_eight(vectors_ + place(rank, column), projection.down, min(first_rank + rank, projection.rank - 1),
                 first_column + column);
    }
  }

  __device__ uint4 at(int rank, unsigned column) const { return vectors_[place(rank, column % kColumns)]; }

 private:
  static constexpr int kVectors = kColumns / 8;

  /// Eight lanes read four vectors of two neighbouring ranks, which this puts in different banks.
  static __device__ unsigned place(unsigned rank, unsigned column) {
    return rank * kVectors + (column / 8 ^ rank % 2 * 4);
  }

  uint4 vectors_[kSliceRanks * kVectors];
};

template <int kColumns>
class SmoothSlice {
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
struct Slice {
  DownSlice<kColumns> down;
  SmoothSlice<kColumns> smooth;
};

}  // namespace halfbyte::cuda::scaled
