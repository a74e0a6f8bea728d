// Half of a tile's accumulators, 128 channels wide, which is what an epilogue works on at one time: in the
// registers of eight warps, and in shared memory where a stage sums over tokens.
#pragma once

#include "device/cuda/ptx/barrier.cuh"
#include "ops/act_quant/cuda/fragment.cuh"
#include "ops/gemm/cuda/w4a4_w8a8/kernels.h"

namespace halfbyte::cuda::act_quant {

inline constexpr int kTileThreads = kTileWarps * kWarpThreads;
inline constexpr int kTileAccumulators = kTileTokens * kTileChannels / kTileThreads;  ///< Of one thread.

inline constexpr int kSubtileChannels = 128;
inline constexpr int kSubtileRuns = kSubtileChannels / kRunChannels;

/// Where a thread's accumulator has value `i` of a run's eight, in its first or second row.
__device__ constexpr int sum_index(int run, int half, int i) {
  return 16 * run + i / 2 * 4 + 2 * half + i % 2;
}

struct Subtile {
  Eight v[kSubtileRuns][2];
  Position at;
  int first_channel;

  /// Calls `function(values, run, half)`.
  template <class Function>
  __device__ void for_each(Function function) {
#pragma unroll
    for (int i = 0; i < 2 * kSubtileRuns; ++i) function(v[i / 2][i % 2], i / 2, i % 2);
  }
};

/// A subtile of all 128 tokens in 16 bits, for GEMMs in which the tokens are K. All eight warps make it
/// and let go of it together.
template <class T>
class StagedSubtile {
 public:
  static constexpr int kBytes = kTileTokens * kSubtileChannels * 2;
  static constexpr int kStepTokens = 32;

  /// Two steps of 16 tokens, as an instruction's B.
  struct Fragment {
    std::uint32_t at[4];
  };

  /// A warp writes only its own eighth of `memory`.
  __device__ StagedSubtile(Subtile& subtile, std::byte* memory) : memory_(memory) {
    const int first_token = threadIdx.x / kWarpThreads * kFragmentRows + lane_index() / 4;
    subtile.for_each([&](const Eight& v, int run, int half) {
      *octet(first_token + 8 * half, 4 * run + lane_index() % 4) =
          subtile.at.has_row(half) ? pack<T>(v) : uint4{};
    });
    ptx::bar_sync<1, kTileThreads>();
  }

  __device__ ~StagedSubtile() { ptx::bar_sync<1, kTileThreads>(); }

  /// Eight channels of 32 tokens.
  __device__ Fragment load(int first_token, int first_channel) const {
    Fragment fragment;
    ptx::ldmatrix_x4_trans(fragment.at, octet(first_token + lane_index(), first_channel / 8));
    return fragment;
  }

  /// accumulators[0..3] += [upper; lower]^T * b
  static __device__ void multiply(float* accumulators, const Fragment& upper, const Fragment& lower,
                                  const Fragment& b) {
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      ptx::mma_m16n8k16<T>(accumulators, {upper.at[i], lower.at[i], upper.at[i + 1], lower.at[i + 1]},
                           b.at[i], b.at[i + 1]);
    }
  }

  /// Leaves the accumulators of b's channels 2t and 2t + 1 in accumulators[0] and accumulators[1].
  static __device__ void add_tokens(float* accumulators, const Fragment& b) {
    const std::uint32_t ones = pack_pair<T>(1, 1);
    multiply(accumulators, {{ones, ones, ones, ones}}, {}, b);
  }

 private:
  /// Swizzled so that neither the stores nor ldmatrix meet a bank conflict.
  __device__ uint4* octet(int token, int index) const {
    return reinterpret_cast<uint4*>(memory_) + token * (kSubtileChannels / 8) +
           (index ^ (token % 2 * 4 + token / 2 % 4));
  }

  std::byte* memory_;
};

}  // namespace halfbyte::cuda::act_quant
