// The GEMM of E4M3 weights and E4M3 activations on Hopper, with a scale on each side for every 128 columns.
//
// As in wgmma_sm90.cuh, weights are the A operand, from the same tiles: their codes only have to be made
// bytes again. The tensor cores sum one block of 128 columns, in fewer bits than float32 has. That sum is
// then scaled and added to the accumulators in float32. Two sets of sums alternate, so that the tensor cores
// fill one while the other is added.
//
// A tile is 128 channels by 256 tokens, multiplied in quarters so that those sums fit the registers. L2 could
// not feed such tiles one by one, so blocks come in pairs, each of which copies half of their activations
// into both.
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "device/cuda/ptx/tma.cuh"
#include "device/cuda/ptx/wgmma.cuh"
#include "device/cuda/ring.cuh"
#include "device/cuda/tensor_map.h"
#include "ops/gemm/cuda/epilogue.cuh"
#include "ops/gemm/cuda/weight_only/float_codes.h"
#include "ops/gemm/cuda/weight_only/kernels.h"

namespace halfbyte::cuda {
namespace {

constexpr int kTokens = kFp8Tile.tokens;
constexpr int kHalfTokens = kTokens / 2;
constexpr int kQuarterTokens = kTokens / 4;
constexpr int kStages = 4;
constexpr int kThreads = (kConsumerWarps + 4) * kWarpThreads;
constexpr int kSteps = kTileColumns / 32;

constexpr int kTileBytes = TileLayout{.bits = 8, .groups = 1, .planes = 1}.tile_bytes();
constexpr int kTilePieces = 2;  ///< A side of a box has at most 2 KiB.

struct alignas(1024) Stage {
  std::byte activations[2][kHalfTokens * kTileColumns];
  float4 token_scales[4][kQuarterTokens / 4];
  std::byte weights[kConsumerWarps][kTileBytes];
};
constexpr int kCopiedBytes =
    sizeof(Stage::activations) + sizeof(Stage::token_scales) + sizeof(Stage::weights);
static_assert(kFp8Tile.channels == kConsumerWarps * kTileChannels &&
              kStages * sizeof(Stage) <= hopper_shared_bytes(1));

struct Arguments {
  CUtensorMap activations;
  CUtensorMap weights;
  CUtensorMap token_scales;
  TileScheduler scheduler;  ///< Its channel tiles are those of both blocks.
  Output output;
};

__device__ void produce(const Arguments& arguments, Stage* stages, RingCursor ring) {
  const ptx::CachePolicy policy = ptx::createpolicy_evict_normal();
  ptx::griddepcontrol_wait();
  for (int index = blockIdx.y; index < arguments.scheduler.tiles(); index += gridDim.y) {
    const OutputTile tile = arguments.scheduler.tile(index);
    const int first_panel = (2 * tile.channel_tile + blockIdx.x) * kConsumerWarps;
    const int first_token = tile.token_tile * kTokens;
#pragma unroll 1
    for (int k = 0; k < arguments.scheduler.stages; ++k, ring.advance()) {
      Stage& stage = stages[ring.stage()];
      ring.wait_until_empty();
      ring.expect_bytes(kCopiedBytes);
      ptx::cp_async_bulk_tensor_2d_multicast(
          stage.activations[blockIdx.x], arguments.activations,
          {k * kTileColumns, first_token + static_cast<int>(blockIdx.x) * kHalfTokens}, ring.full_barrier(),
          0b11);
      ptx::cp_async_bulk_tensor_3d(stage.weights, arguments.weights, {0, k * kTilePieces, first_panel},
                                   ring.full_barrier(), policy);
      ptx::cp_async_bulk_tensor_3d(stage.token_scales, arguments.token_scales, {first_token / 2, k, 0},
                                   ring.full_barrier(), policy);
    }
  }
  ring.wait_until_all_empty();
}

/// A lane's share of one weight tile.
struct Weights {
  std::uint32_t fragments[kSteps][4];
  float2 scales;  ///< Of its even and its odd channel.

  __device__ explicit Weights(const std::byte* tile) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint4 words = reinterpret_cast<const uint4*>(tile)[step * kWarpThreads + lane_index()];
      to_bytes(words.x, words.y, fragments[step][0], fragments[step][1]);
      to_bytes(words.z, words.w, fragments[step][2], fragments[step][3]);
    }
    scales =
        unpack_pair<half>(reinterpret_cast<const std::uint32_t*>(tile + code_bytes(8))[lane_index() / 4]);
  }

  /// Each 16 bits of a word have the even channel's sign, the odd one's upper three bits and sign, the even
  /// one's other seven bits, and the odd one's lower four: see float_codes.h.
  static __device__ void to_bytes(std::uint32_t first, std::uint32_t second, std::uint32_t& even,
                                  std::uint32_t& odd) {
    const auto select = [](std::uint32_t mask, std::uint32_t set, std::uint32_t clear) {
      return (set & mask) | (clear & ~mask);
    };
    const std::uint32_t low = __byte_perm(first, second, 0x6420);
    const std::uint32_t high = __byte_perm(first, second, 0x7531);
    even = select(0x0F0F0F0FU, low >> 4, select(0x80808080U, high, high << 4));
    odd = select(0x0F0F0F0FU, low, select(0x80808080U, high << 4, high));
  }
};

using Sums = float[kQuarterTokens / 2];

__device__ __forceinline__ void start_product(Sums& sums, const Weights& weights, std::uint64_t activations) {
  ptx::pin_registers(sums);
  ptx::wgmma_fence();
  ptx::wgmma_e4m3<false>(sums, weights.fragments[0], activations);
#pragma unroll
  for (int step = 1; step < kSteps; ++step)
    ptx::wgmma_e4m3<true>(sums, weights.fragments[step], ptx::advance_descriptor(activations, 32 * step));
  ptx::wgmma_commit_group();
}

/// The scales of a lane's tokens in a quarter.
struct TokenScales {
  float4 runs[kQuarterTokens / 16];

  __device__ explicit TokenScales(const float4* all) {
#pragma unroll
    for (int run = 0; run < kQuarterTokens / 16; ++run) runs[run] = all[4 * run + lane_index() % 4];
  }
};

__device__ __forceinline__ void add_scaled(float* accumulators, Sums& sums, float2 channel_scales,
                                           const TokenScales& tokens) {
  ptx::pin_registers(sums);
#pragma unroll
  for (int run = 0; run < kQuarterTokens / 16; ++run) {
    const float4 four = tokens.runs[run];
    const float own[] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float scale = own[i / 4 * 2 + i % 2] * (i % 4 < 2 ? channel_scales.x : channel_scales.y);
      accumulators[8 * run + i] = fmaf(sums[8 * run + i], scale, accumulators[8 * run + i]);
    }
  }
}

/// Adds one block of columns.
__device__ __forceinline__ void multiply(float* accumulators, Sums (&sums)[2], const Stage& stage, int warp) {
  Weights weights(stage.weights[warp]);
  ptx::pin_registers(weights.fragments);
  const std::uint64_t activations = ptx::swizzled_descriptor(ptx::shared_address(stage.activations));
  start_product(sums[0], weights, activations);
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
    const TokenScales tokens(stage.token_scales[quarter]);  // Early, as shared memory is busy and slow.
    if (quarter < 3) {
      start_product(sums[(quarter + 1) % 2], weights,
                    ptx::advance_descriptor(activations, (quarter + 1) * kQuarterTokens * kTileColumns));
      ptx::wgmma_wait_group<1>();
    } else {
      ptx::wgmma_wait_group<0>();
    }
    add_scaled(accumulators + quarter * kQuarterTokens / 2, sums[quarter % 2], weights.scales, tokens);
  }
}

template <class T>
__device__ void consume(const Arguments& arguments, const Stage* stages, RingCursor ring, int warp) {
  const Output& out = arguments.output;
  ptx::griddepcontrol_wait();
  for (int index = blockIdx.y; index < arguments.scheduler.tiles(); index += gridDim.y) {
    float accumulators[kTokens / 2] = {};
    Sums sums[2] = {};
#pragma unroll 1
    for (int k = 0; k < arguments.scheduler.stages; ++k, ring.advance()) {
      ring.wait_until_full();
      multiply(accumulators, sums, stages[ring.stage()], warp);
      ring.release_in_pair_if(true);
    }
    const OutputTile tile = arguments.scheduler.tile(index);
    const int panel = (2 * tile.channel_tile + blockIdx.x) * kConsumerWarps + warp;
    const Place origin = first_place(tile.token_tile * kTokens, panel * kTileChannels);
    // A channel's factor expects the codes as float16 has them.
    constexpr float kCodeFactor = 1.0F / (1 << -float_code_exponent(8));
    ScaleAndBias affine(out, origin.channel);
    affine.values.x *= kCodeFactor;
    affine.values.z *= kCodeFactor;
    finish_linear<T>(out, affine, accumulators, origin, out.tokens);
    __syncwarp();
  }
}

/// The grid is (2, pairs).
template <class T>
__global__ void __launch_bounds__(kThreads, 1) fp8_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) std::byte swizzled_shared[];
  __shared__ RingBarriers<kStages> barriers;
  const int warp = warp_index();
  ptx::griddepcontrol_launch_dependents();
  if (warp == 0) barriers.init(1, 2 * kConsumerWarps);
  __syncthreads();
  ptx::barrier_cluster_relaxed();
  auto* stages = reinterpret_cast<Stage*>(swizzled_shared);
  if (warp >= kConsumerWarps) {
    ptx::setmaxnreg_dec<24>();
    if (warp == kConsumerWarps && ptx::elect_one()) produce(arguments, stages, {barriers, kStages});
    __syncwarp();
  } else {
    ptx::setmaxnreg_inc<240>();
    consume<T>(arguments, stages, {barriers, kStages}, warp);
  }
}

}  // namespace

void launch_fp8(const Queue& queue, const Gemm& gemm, const void* rounded) {
  constexpr int kBandTiles = 8;
  const TileLayout& layout = gemm.layout;
  const Fp8Input input{gemm.input.tokens, gemm.input.features};
  constexpr unsigned kPieceWords = kTileBytes / kTilePieces / 8;
  const Arguments arguments{
      swizzled_matrix_map({rounded, DType::uint8, {input.tokens, input.features}, queue.device}, kHalfTokens),
      word_array_map(queue.device, gemm.tiles,
                     {kPieceWords, static_cast<unsigned>(kTilePieces * layout.k_blocks),
                      static_cast<unsigned>(layout.channel_tiles)},
                     {kPieceWords, kTilePieces, kConsumerWarps}),
      word_array_map(queue.device, static_cast<const std::byte*>(rounded) + input.scales_byte(),
                     {input.scale_pitch() / 2U, static_cast<unsigned>(layout.k_blocks), 1},
                     {kTokens / 2, 1, 1}),
      {ceil_div(layout.channel_tiles, 2 * kConsumerWarps), ceil_div(input.tokens, kTokens), kBandTiles,
       layout.k_blocks, 1},
      gemm.output};
  const int pairs = std::clamp(gpu_info(queue.device).multiprocessors / 2, 1, arguments.scheduler.tiles());
  with_type(gemm.dtype, [&]<class T>() {
    launch<fp8_kernel<T>>(queue, {dim3(2, pairs), kThreads, kStages * sizeof(Stage), 2}, arguments);
  });
}

}  // namespace halfbyte::cuda
