// The GEMM of E4M3 weights and E4M3 activations on Hopper, with a scale on each side for every 128 columns.
//
// The tensor cores sum one block of 128 columns, in fewer bits than float32 has. That sum is then scaled and
// added to the accumulators in float32, by one warpgroup while the other has the tensor cores.
//
// Unlike in wgmma_sm90.cuh, tokens are the tensor cores' rows. A lane then needs four tokens' scales and not
// 64, whose loads would compete with the operands'. So weights are read from shared memory, where three warps
// turn each tile's codes into rows of bytes.
//
// A tile is 128 channels by 256 tokens. L2 could not feed such tiles one by one, so blocks come in pairs,
// each of which copies half of their activations into both.
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "device/cuda/ptx/mma.cuh"
#include "device/cuda/ptx/tma.cuh"
#include "device/cuda/ptx/wgmma.cuh"
#include "device/cuda/ring.cuh"
#include "device/cuda/tensor_map.h"
#include "ops/gemm/cuda/weight_only/float_codes.h"
#include "ops/gemm/cuda/weight_only/fp8_epilogue.cuh"
#include "ops/gemm/cuda/weight_only/kernels.h"

namespace halfbyte::cuda {
namespace {

constexpr int kTokens = kFp8Tile.tokens;
constexpr int kHalfTokens = kTokens / 2;
constexpr int kPanels = TokenMajorTile::kPanels;
constexpr int kStages = 4;
constexpr int kConverterWarps = 3;
constexpr int kThreads = (kConsumerWarps + 1 + kConverterWarps) * kWarpThreads;
constexpr int kSteps = kTileColumns / 32;

// TMA's words have 8 bytes.
constexpr int kCodeWords = code_bytes(8) / 8;
constexpr int kScaleWords = kPlaneBytes / 8;

struct alignas(1024) Stage {
  std::byte activations[2][kHalfTokens * kTileColumns];
  std::byte weights[kPanels][code_bytes(8)];
  float token_scales[kTokens];
  uint2 channel_scales[kPanels * kScaleWords];  ///< Four float16 each.
};
constexpr int kCopiedBytes = offsetof(Stage, channel_scales) + sizeof(Stage::channel_scales);
static_assert(kFp8Tile.channels == kPanels * kTileChannels &&
              kStages * sizeof(Stage) <= hopper_shared_bytes(1));

struct Arguments {
  CUtensorMap activations;
  CUtensorMap weights;
  CUtensorMap channel_scales;
  CUtensorMap token_scales;
  TileScheduler scheduler;  ///< Its channel tiles are those of both blocks.
  Output output;
  bool vectors;  ///< As `has_vectors_of_four`.
};

__device__ void produce(const Arguments& arguments, Stage* stages, RingCursor ring) {
  const ptx::CachePolicy policy = ptx::createpolicy_evict_normal();
  ptx::griddepcontrol_wait();
  for (int index = blockIdx.y; index < arguments.scheduler.tiles(); index += gridDim.y) {
    const OutputTile tile = arguments.scheduler.tile(index);
    const int first_panel = (2 * tile.channel_tile + blockIdx.x) * kPanels;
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
      ptx::cp_async_bulk_tensor_3d(stage.weights, arguments.weights, {0, k, first_panel}, ring.full_barrier(),
                                   policy);
      ptx::cp_async_bulk_tensor_3d(stage.channel_scales, arguments.channel_scales,
                                   {kCodeWords, k, first_panel}, ring.full_barrier(), policy);
      ptx::cp_async_bulk_tensor_3d(stage.token_scales, arguments.token_scales, {first_token / 2, k, 0},
                                   ring.full_barrier(), policy);
    }
  }
  ring.wait_until_all_empty();
}

/// Each 16 bits of a word have the even channel's sign, the odd one's upper three bits and sign, the even
/// one's other seven bits, and the odd one's lower four: see float_codes.h.
__device__ void to_bytes(std::uint32_t first, std::uint32_t second, std::uint32_t& even, std::uint32_t& odd) {
  const auto select = [](std::uint32_t mask, std::uint32_t set, std::uint32_t clear) {
    return (set & mask) | (clear & ~mask);
  };
  const std::uint32_t low = __byte_perm(first, second, 0x6420);
  const std::uint32_t high = __byte_perm(first, second, 0x7531);
  even = select(0x0F0F0F0FU, low >> 4, select(0x80808080U, high, high << 4));
  odd = select(0x0F0F0F0FU, low, select(0x80808080U, high << 4, high));
}

/// Rewrites a tile's codes in their place as 16 swizzled rows: the even channels, then the odd ones.
__device__ __forceinline__ void convert_tile(std::byte* tile) {
  uint4 words[kSteps];
#pragma unroll
  for (int step = 0; step < kSteps; ++step)
    words[step] = reinterpret_cast<const uint4*>(tile)[step * kWarpThreads + lane_index()];
  __syncwarp();
  const int row = lane_index() % kTileChannels;
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    std::uint32_t bytes[4];
    to_bytes(words[step].x, words[step].y, bytes[0], bytes[1]);
    to_bytes(words[step].z, words[step].w, bytes[2], bytes[3]);
    ptx::stmatrix_x4(tile + row * kTileColumns + ((2 * step + lane_index() / 16) ^ row % 8) * 16, bytes);
  }
}

/// `copied` is the ring that TMA fills, and `converted` the same stages once their weights are operands.
struct Rings {
  RingCursor copied;
  RingCursor converted;

  __device__ void advance() {
    copied.advance();
    converted.advance();
  }
};

__device__ void convert(const Arguments& arguments, Stage* stages, Rings rings, int warp) {
  for (int index = blockIdx.y; index < arguments.scheduler.tiles(); index += gridDim.y) {
#pragma unroll 1
    for (int k = 0; k < arguments.scheduler.stages; ++k, rings.advance()) {
      rings.copied.wait_until_full();
#pragma unroll 1
      for (int panel = warp; panel < kPanels; panel += kConverterWarps)
        convert_tile(stages[rings.copied.stage()].weights[panel]);
      ptx::fence_proxy_async();
      rings.converted.publish_as_thread();
    }
  }
}

using Sums = float[kPanels * 8];

__device__ __forceinline__ void start_product(Sums& sums, const std::byte* activations, const Stage& stage) {
  const std::uint64_t a = ptx::swizzled_descriptor(ptx::shared_address(activations));
  const std::uint64_t b = ptx::swizzled_descriptor(ptx::shared_address(stage.weights));
  ptx::pin_registers(sums);
  ptx::wgmma_fence();
  ptx::wgmma_shared<__nv_fp8_e4m3, kFp8Tile.channels, false>(sums, a, b);
#pragma unroll
  for (int step = 1; step < kSteps; ++step) {
    ptx::wgmma_shared<__nv_fp8_e4m3, kFp8Tile.channels>(sums, ptx::advance_descriptor(a, 32 * step),
                                                        ptx::advance_descriptor(b, 32 * step));
  }
  ptx::wgmma_commit_group();
}

/// `channel_scales(panel, index)` gives those of one of the lane's two pairs of channels.
template <class Scales>
__device__ __forceinline__ void add_scaled(Sums& accumulators, const Sums& sums, float2 token_scales,
                                           Scales channel_scales) {
#pragma unroll
  for (int i = 0; i < kPanels * 8; ++i) {
    const float2 channels = channel_scales(i / 8, i % 2);
    const float scale = (i % 4 < 2 ? token_scales.x : token_scales.y) * (i % 8 < 4 ? channels.x : channels.y);
    accumulators[i] = fmaf(sums[i], scale, accumulators[i]);
  }
}

/// Adds one block of columns. `token` is the lane's first within the tile.
__device__ __forceinline__ void multiply(TokenMajorTile& tile, Sums& sums, const Stage& stage, int group,
                                         int token) {
  // A channel's factor expects the codes as float16 has them.
  constexpr float kCodeFactor = 1.0F / (1 << -float_code_exponent(8));
  std::uint32_t first_pair = 0;
  bool alike = false;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    start_product(sums, stage.activations[group] + tile.token(2 * half) * kTileColumns, stage);
    if (half == 0) {
      // Checkpoints have one scale for 128 channels, or two where a gate's channels alternate with others.
      first_pair = stage.channel_scales[0].x;
      const uint2 own = stage.channel_scales[lane_index()];
      alike = __all_sync(kAllLanes, own.x == first_pair && own.y == first_pair);
    }
    const float2 token_scales{stage.token_scales[token + tile.token(2 * half)] * kCodeFactor,
                              stage.token_scales[token + tile.token(2 * half + 1)] * kCodeFactor};
    const float2 shared = unpack_pair<__half>(first_pair);
    ptx::wgmma_wait_group<0>();
    ptx::pin_registers(sums);
    if (alike) {
      add_scaled(tile.halves[half], sums, token_scales, [&](int, int) { return shared; });
    } else {
      add_scaled(tile.halves[half], sums, token_scales, [&](int panel, int index) {
        const uint2 four = stage.channel_scales[panel * kScaleWords + lane_index() % 4];
        return unpack_pair<__half>(index == 0 ? four.x : four.y);
      });
    }
  }
}

template <class T>
__device__ void consume(const Arguments& arguments, const Stage* stages, Rings rings, int warp) {
  const Output& out = arguments.output;
  const int token = warp / 4 * kHalfTokens + warp % 4 * 16 + lane_index() / 4;
  ptx::griddepcontrol_wait();
  for (int index = blockIdx.y; index < arguments.scheduler.tiles(); index += gridDim.y) {
    TokenMajorTile accumulators;
    Sums sums = {};
#pragma unroll 1
    for (int k = 0; k < arguments.scheduler.stages; ++k, rings.advance()) {
      rings.copied.wait_until_full();
      rings.converted.wait_until_full();
      multiply(accumulators, sums, stages[rings.copied.stage()], warp / 4, token);
      rings.copied.release_in_pair_if(true);
    }
    const OutputTile tile = arguments.scheduler.tile(index);
    const int first_channel = (2 * tile.channel_tile + blockIdx.x) * kFp8Tile.channels;
    finish_token_major<T>(out, arguments.vectors, accumulators,
                          {tile.token_tile * kTokens + token, first_channel + lane_index() % 4 * 4});
    __syncwarp();
  }
}

/// The grid is (2, pairs).
template <class T>
__global__ void __launch_bounds__(kThreads, 1) fp8_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) std::byte swizzled_shared[];
  __shared__ RingBarriers<kStages> copied;
  __shared__ RingBarriers<kStages> converted;
  const int warp = warp_index();
  ptx::griddepcontrol_launch_dependents();
  if (warp == 0) copied.init(1, 2 * kConsumerWarps);
  if (warp == 1) converted.init(kConverterWarps * kWarpThreads, 1);
  __syncthreads();
  ptx::barrier_cluster_relaxed();
  auto* stages = reinterpret_cast<Stage*>(swizzled_shared);
  const Rings rings{{copied, kStages}, {converted, kStages}};
  if (warp >= kConsumerWarps) {
    ptx::setmaxnreg_dec<40>();
    if (warp > kConsumerWarps) {
      convert(arguments, stages, rings, warp - kConsumerWarps - 1);
    } else if (ptx::elect_one()) {
      produce(arguments, stages, rings.copied);
    }
    __syncwarp();
  } else {
    ptx::setmaxnreg_inc<232>();
    consume<T>(arguments, stages, rings, warp);
  }
}

}  // namespace

void launch_fp8(const Queue& queue, const Gemm& gemm, const void* rounded) {
  constexpr int kBandTiles = 8;
  const TileLayout& layout = gemm.layout;
  const Fp8Input input{gemm.input.tokens, gemm.input.features};
  const auto tiles_map = [&](unsigned words) {
    return word_array_map(queue.device, gemm.tiles,
                          {kCodeWords + kScaleWords, static_cast<unsigned>(layout.k_blocks),
                           static_cast<unsigned>(layout.channel_tiles)},
                          {words, 1, kPanels});
  };
  const Arguments arguments{
      swizzled_matrix_map({rounded, DType::uint8, {input.tokens, input.features}, queue.device}, kHalfTokens),
      tiles_map(kCodeWords),
      tiles_map(kScaleWords),
      word_array_map(queue.device, static_cast<const std::byte*>(rounded) + input.scales_byte(),
                     {input.scale_pitch() / 2U, static_cast<unsigned>(layout.k_blocks), 1},
                     {kTokens / 2, 1, 1}),
      {ceil_div(layout.channel_tiles, 2 * kPanels), ceil_div(input.tokens, kTokens), kBandTiles,
       layout.k_blocks, 1},
      gemm.output,
      has_vectors_of_four(gemm.output)};
  const int pairs = std::clamp(gpu_info(queue.device).multiprocessors / 2, 1, arguments.scheduler.tiles());
  with_type(gemm.dtype, [&]<class T>() {
    launch<fp8_kernel<T>>(queue, {dim3(2, pairs), kThreads, kStages * sizeof(Stage), 2}, arguments);
  });
}

}  // namespace halfbyte::cuda
