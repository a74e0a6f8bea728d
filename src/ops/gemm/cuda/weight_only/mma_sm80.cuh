// The GEMM for any number of tokens on cards without wgmma.
//
// A block of eight warps computes one output tile, through a pipeline of cp.async stages. Each warp takes one
// weight tile of a stage. In a narrow output tile the warps also divide K, so that small problems still make
// many blocks; their sums are added through shared memory in a fixed order.
#pragma once

#include "device/cuda/ptx/cp_async.cuh"
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "device/cuda/ptx/mma.cuh"
#include "ops/gemm/cuda/epilogue.cuh"
#include "ops/gemm/cuda/weight_only/kernels.h"
#include "ops/gemm/cuda/weight_only/unpack.cuh"

namespace halfbyte::cuda {
namespace {

constexpr int kThreads = kConsumerWarps * kWarpThreads;

template <class T, int kBits, Codes kCodes, int kChannels, int kTokens>
class MmaBlock {
 public:
  /// As many as fit the 99 KiB of the smallest cards, at the largest tiles.
  static constexpr int kStages = kBits == 4 ? 3 : 2;

  static HALFBYTE_HOST_DEVICE constexpr int stage_bytes(const TileLayout& layout) {
    return kActivationBytes + kConsumerWarps * layout.tile_bytes();
  }

  __device__ MmaBlock(const Gemm& gemm, std::byte* shared)
      : gemm_(gemm), layout_(gemm.layout), shared_(shared), warp_(warp_index()) {
    const int token_tiles = gemm.groups.token_tiles(gemm.input.tokens, kTokens);
    tokens_ = gemm.groups.tile(blockIdx.x % token_tiles, gemm.input.tokens, kTokens);
    panel_ = blockIdx.x / token_tiles * kPanels + warp_ % kPanels;
  }

  __device__ void run() {
    if (tokens_.first >= tokens_.end) return;
    const int rounds = ceil_div(layout_.k_blocks, kWarpsAlongK);
    for (int round = 0; round < kStages - 1; ++round) load(round);
    const TileAddress<kBits> address(tile(0), layout_);
    float accumulators[kTokens / 2] = {};
    for (int round = 0; round < rounds; ++round) {
      ptx::cp_async_wait_group<kStages - 2>();
      __syncthreads();  // This round's stage is complete, and the last round's is free.
      load(round + kStages - 1);
      if (!has_tile(round)) continue;
      with_unpacking<kBits, kCodes>(
          layout_, [&]<Unpacking kUnpacking>() { multiply<kUnpacking>(accumulators, address, round); });
    }
    if constexpr (kWarpsAlongK > 1) add_warps(accumulators);
    if (warp_ >= kPanels) return;
    const Place origin = first_place(tokens_.first, panel_ * kTileChannels);
    finish_linear<T>(gemm_.output,
                     ScaleAndBias(gemm_.output, origin.channel, earlier_panels() * kTileChannels),
                     accumulators, origin, tokens_.end);
  }

 private:
  static constexpr int kPanels = kChannels / kTileChannels;
  static constexpr int kWarpsAlongK = kConsumerWarps / kPanels;
  static constexpr int kStageColumns = kWarpsAlongK * kTileColumns;
  static constexpr int kRowPitch = kStageColumns + 8;  ///< Padded, so that ldmatrix meets no bank conflicts.
  static constexpr int kActivationBytes = kTokens * kRowPitch * 2;

  __device__ std::int64_t earlier_panels() const {
    return std::int64_t{tokens_.matrix} * layout_.channel_tiles;
  }
  __device__ int k_block(int round) const { return round * kWarpsAlongK + warp_ / kPanels; }
  __device__ bool has_tile(int round) const {
    return panel_ < layout_.channel_tiles && k_block(round) < layout_.k_blocks;
  }

  __device__ std::byte* stage(int round) const { return shared_ + round % kStages * stage_bytes(layout_); }
  __device__ T* activations(int round) const { return reinterpret_cast<T*>(stage(round)); }
  __device__ std::byte* tile(int round) const {
    return stage(round) + kActivationBytes + warp_ * layout_.tile_bytes();
  }

  __device__ void load(int round) const {
    const Input& input = gemm_.input;
    if (has_tile(round)) {
      const std::byte* from = gemm_.tiles + layout_.tile_offset(earlier_panels() + panel_, k_block(round));
      for (int i = lane_index() * 16; i < layout_.tile_bytes(); i += kWarpThreads * 16)
        ptx::cp_async(tile(round) + i, from + i);
    }
    if (round * kWarpsAlongK < layout_.k_blocks) {
#pragma unroll
      for (int first = 0; first < kTokens * kStageColumns; first += kThreads * 8) {
        const int row = (first + threadIdx.x * 8) / kStageColumns;
        const int column = (first + threadIdx.x * 8) % kStageColumns;
        const int feature = round * kStageColumns + column;
        const int count = tokens_.first + row < tokens_.end ? max(min(input.features - feature, 8), 0) : 0;
        const T* from =
            static_cast<const T*>(input.x) + (count > 0 ? (tokens_.first + row) * input.stride + feature : 0);
        ptx::cp_async(activations(round) + row * kRowPitch + column, from, count * 2);
      }
    }
    ptx::cp_async_commit_group();
  }

  template <Unpacking kUnpacking>
  __device__ void multiply(float (&accumulators)[kTokens / 2], const TileAddress<kBits>& address,
                           int round) const {
    const T* x = activations(round) + lane_index() % 8 * kRowPitch + warp_ / kPanels * kTileColumns +
                 lane_index() / 8 * 8;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Fragments weights;
      HalfTile<T, kBits, kUnpacking>(address, round % kStages * stage_bytes(layout_), half, layout_)
          .unpack(weights, layout_);
#pragma unroll
      for (int step = 0; step < kHalfTileSteps; step += 2) {
#pragma unroll
        for (int block = 0; block < kTokens / 8; ++block) {
          std::uint32_t b[4];
          ptx::ldmatrix_x4(b, x + block * 8 * kRowPitch + (half * kHalfTileSteps + step) * kStepColumns);
          ptx::mma_m16n8k16<T>(accumulators + 4 * block, weights[step], b[0], b[1]);
          ptx::mma_m16n8k16<T>(accumulators + 4 * block, weights[step + 1], b[2], b[3]);
        }
      }
    }
  }

  /// Leaves the sums in the first `kPanels` warps.
  __device__ void add_warps(float (&accumulators)[kTokens / 2]) const {
    static_assert(kTokens / 2 * kThreads * sizeof(float) <= kStages * kActivationBytes);
    float* sums = reinterpret_cast<float*>(shared_) + threadIdx.x;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) sums[i * kThreads] = accumulators[i];
    __syncthreads();
    if (warp_ >= kPanels) return;
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) {
#pragma unroll
      for (int part = 1; part < kWarpsAlongK; ++part)
        accumulators[i] += sums[i * kThreads + part * kPanels * kWarpThreads];
    }
  }

  const Gemm& gemm_;
  const TileLayout& layout_;
  std::byte* shared_;
  int warp_;
  TokenTile tokens_;
  int panel_;
};

template <class Block>
__global__ void __launch_bounds__(kThreads, 2) mma_kernel(const __grid_constant__ Gemm gemm) {
  extern __shared__ __align__(128) std::byte shared[];
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();  // Not earlier: see `GemmCall::settled_row_starts`.
  Block(gemm, shared).run();
}

template <int kBits, Codes kCodes>
void launch_mma_for(const Queue& queue, const Gemm& gemm, const KernelConfig& config) {
  const dim3 blocks(ceil_div(gemm.output.channels, config.tile.channels) *
                    gemm.groups.token_tiles(gemm.input.tokens, config.tile.tokens));
  with_type(gemm.dtype, [&]<class T>() {
    with_tile<kMmaTiles>(config.tile, [&]<int kChannels, int kTokens>() {
      using Block = MmaBlock<T, kBits, kCodes, kChannels, kTokens>;
      launch<mma_kernel<Block>>(queue, {blocks, kThreads, Block::kStages * Block::stage_bytes(gemm.layout)},
                                gemm);
    });
  });
}

}  // namespace
}  // namespace halfbyte::cuda
