// A thread's part of a finished tile in 16 bits, on its way to memory.
//
// Persistent blocks finish their tiles at the same moment, and L2 takes microseconds to accept them all. So
// the words stay in registers, and leave one vector at a time while the next tile is multiplied.
#pragma once

#include "ops/gemm/cuda/w4a4_w8a8/subtile.cuh"

namespace halfbyte::cuda::act_quant {

template <class T>
class HeldOutput {
 public:
  static constexpr int kFragments = kTileChannels / kFragmentColumns;
  static constexpr int kVectors = 4 * kFragments;

  static __device__ bool can_hold(const Matrix& output, const Tile& tile) {
    return takes_words(output, tile.end_channel) && tile.end_channel % 8 == 0;
  }

  __device__ void pack_accumulators(const float (&accumulators)[kTileAccumulators]) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      Eight v;
      v.update([&](float, int j) { return accumulators[sum_index(i / 2, i % 2, j)]; });
      fragments[i / 4].at[i % 4] = pack<T>(v);
    }
  }

  /// Until this is called there is nothing to store.
  __device__ void address(const Matrix& output, const Position& at, int end_channel) {
    first_ =
        reinterpret_cast<uint4*>(static_cast<T*>(output.data) + at.row(0) * output.stride + at.column(0));
    second_ = first_ + output.stride;  // Eight rows on, in vectors of eight.
    const int runs = ceil_div(max(end_channel - at.column(0), 0), kRunChannels);
    due_ = ((1 << 2 * runs) - 1) & ((at.has_row(0) ? 0x5555 : 0) | (at.has_row(1) ? 0xAAAA : 0));
  }

  /// Stores those of the vectors with a bit in `chosen` that are still due.
  __device__ void store(unsigned chosen = ~0U) {
    chosen &= due_;
    due_ ^= chosen;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if ((chosen >> i & 1) != 0) (i % 2 == 0 ? first_ : second_)[i / 2 * 4] = fragments[i / 4].at[i % 4];
    }
  }

  FragmentWords fragments[kFragments];

 private:
  uint4* first_ = nullptr;
  uint4* second_ = nullptr;
  unsigned due_ = 0;
};

}  // namespace halfbyte::cuda::act_quant
