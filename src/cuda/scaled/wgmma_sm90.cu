// The product on Hopper, with both operands in shared memory.
//
// Blocks are persistent. One producer thread feeds a ring with the copy engine; a stage is 128 bytes of K for
// a tile's tokens and channels. Two consumer warpgroups each multiply 64 tokens, scale the sums, and go on
// adding to them from the stages of the low-rank branch.
//
// Alone, a block would ask L2 for 47 bytes a cycle, which is more than its share. So two blocks of a cluster
// take the same channels, and each copies half of the weights into both.
#include "cuda/common/ring.cuh"
#include "cuda/common/tensor_map.h"
#include "cuda/common/tile_scheduler.h"
#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/griddepcontrol.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/scaled/finish.cuh"

namespace halfbyte::cuda::scaled {
namespace {

constexpr int kThreads = kTileThreads + 4 * kWarpThreads;
constexpr int kLaunchRegisters = 168;
constexpr int kProducerRegisters = 40;
constexpr int kConsumerRegisters = 232;

constexpr int kStages = 4;
constexpr int kRowBytes = 128;
constexpr int kStepBytes = 32;
constexpr int kSteps = kRowBytes / kStepBytes;

/// A stage is three boxes: the tokens, and two halves of the channels.
constexpr int kBoxRows = 128;
constexpr int kBoxBytes = kBoxRows * kRowBytes;
constexpr int kStageBytes = 3 * kBoxBytes;
constexpr int kStagingBytes = StagedStrip<half>::kBytes;

struct OperandMaps {
  CUtensorMap tokens;
  CUtensorMap channels;
};

struct Arguments {
  OperandMaps main;
  OperandMaps low_rank;
  Product product;
  TileScheduler scheduler;  ///< Its token tiles are those of a whole cluster.
};

/// The grid is (blocks of a cluster, clusters).
__device__ inline bool paired() { return gridDim.x > 1; }

template <class Function>
__device__ void for_each_tile(const Arguments& arguments, Function function) {
#pragma unroll 1
  for (int index = blockIdx.y; index < arguments.scheduler.tiles(); index += gridDim.y) {
    const OutputTile tile = arguments.scheduler.tile(index);
    function(arguments.product.tiling.tile(tile.token_tile * gridDim.x + blockIdx.x, tile.channel_tile));
  }
}

/// Calls `function(index, steps)` for each stage of ranks that has a bit in `steps`.
template <class Function>
__device__ void for_each_rank_stage(std::uint64_t live_ranks, Function function) {
#pragma unroll 1
  for (int index = 0; live_ranks != 0; ++index, live_ranks >>= kSteps) {
    const unsigned steps = live_ranks & ((1 << kSteps) - 1);
    if (steps != 0) function(index, steps);
  }
}

__device__ void produce(const Arguments& arguments, std::byte* shared, RingCursor ring) {
  ptx::prefetch_tensormap(arguments.main.tokens);
  ptx::prefetch_tensormap(arguments.main.channels);
  ptx::griddepcontrol_wait();
  for_each_tile(arguments, [&](const Tile& tile) {
    const auto load = [&](const OperandMaps& maps, int index) {
      std::byte* stage = shared + ring.stage() * kStageBytes;
      ring.wait_until_empty();
      ring.expect_bytes(kStageBytes);
      ptx::cp_async_bulk_tensor_2d(stage, maps.tokens, {index * kRowBytes, tile.first_token},
                                   ring.full_barrier());
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        std::byte* box = stage + (1 + half) * kBoxBytes;
        const int2 corner{index * kRowBytes, tile.first_channel + half * kBoxRows};
        if (!paired()) {
          ptx::cp_async_bulk_tensor_2d(box, maps.channels, corner, ring.full_barrier());
        } else if (half == blockIdx.x) {
          ptx::cp_async_bulk_tensor_2d_multicast(box, maps.channels, corner, ring.full_barrier(), 0b11);
        }
      }
      ring.advance();
    };
#pragma unroll 1
    for (int index = 0; index < arguments.scheduler.stages; ++index) load(arguments.main, index);
    for_each_rank_stage(arguments.product.live_ranks,
                        [&](int index, unsigned) { load(arguments.low_rank, index); });
  });
  // A block must not exit while the other one can still arrive on its barriers.
#pragma unroll 1
  for (int i = 0; paired() && i < kStages; ++i, ring.advance()) ring.wait_until_empty();
}

template <class T>
class Consumer {
 public:
  __device__ Consumer(const Arguments& arguments, std::byte* shared, RingCursor ring, int warp)
      : arguments_(arguments),
        ring_(ring),
        staging_(shared + kStages * kStageBytes),
        affine_(reinterpret_cast<float4*>(staging_ + warp * (kStagingBytes / kTileWarps))),
        tokens_(ptx::swizzled_descriptor(ptx::shared_address(shared + warp / 4 * kBoxBytes / 2))),
        channels_(ptx::swizzled_descriptor(ptx::shared_address(shared + kBoxBytes))) {}

  __device__ void run() {
    const Product& product = arguments_.product;
    ptx::griddepcontrol_wait();
    for_each_tile(arguments_, [&](const Tile& tile) {
      const Finisher<T> finisher(product, tile, staging_);
      const RowScales row_scales(product, finisher.position(0));
      fetch_affine(tile);

      float sums[kTileSums];
      if (product.kind == OperandKind::e4m3) {
        multiply<__nv_fp8_e4m3>(sums);
      } else if (product.kind == OperandKind::int8) {
        int exact[kTileSums];
        multiply<std::int8_t>(exact);
        integers_to_floats(exact, product, finisher.position(tile.first_channel), sums);
      } else {
        multiply<T>(sums);
      }
      ptx::cp_async_wait_group<0>();
      __syncwarp();
      scale_sums(sums, row_scales,
                 [&](int run, int pair) { return affine_[16 * run + 4 * pair + lane_index() % 4]; });
      __syncwarp();
      add_low_rank(sums);
      finisher.run(sums);
    });
  }

 private:
  /// Each warp has its own copy, in its part of the staging memory, so the warpgroups need not meet.
  __device__ void fetch_affine(const Tile& tile) const {
    const auto* pairs = reinterpret_cast<const float4*>(arguments_.product.affine + tile.first_channel);
#pragma unroll
    for (int first = 0; first < kTileChannels / 2; first += kWarpThreads) {
      const int pair = first + lane_index();
      ptx::cp_async(affine_ + stored_row(2 * pair) / 2, pairs + pair);
    }
    ptx::cp_async_commit_group();
  }

  template <class Element, class Sum>
  __device__ void multiply_step(Sum (&sums)[kTileSums], int step) const {
    const unsigned offset = ring_.stage() * kStageBytes + step * kStepBytes;
    ptx::wgmma_m64n256<Element>(sums, ptx::advance_descriptor(tokens_, offset),
                                ptx::advance_descriptor(channels_, offset));
  }

  __device__ void release(const RingCursor& stage, bool condition) const {
    if (!paired()) return stage.release_if(condition);
    __syncwarp();
    if (condition && lane_index() < 2)
      ptx::mbarrier_arrive_remote(ptx::mapa(stage.empty_barrier(), lane_index()));
  }

  template <class Element, class Sum>
  __device__ void multiply(Sum (&sums)[kTileSums]) {
#pragma unroll
    for (Sum& sum : sums) sum = 0;
    RingCursor previous = ring_;
    ptx::pin_registers(sums);
#pragma unroll 1
    for (int index = 0; index < arguments_.scheduler.stages; ++index) {
      ring_.wait_until_full();
      ptx::wgmma_fence();
#pragma unroll
      for (int step = 0; step < kSteps; ++step) multiply_step<Element>(sums, step);
      ptx::wgmma_commit_group();
      ptx::wgmma_wait_group<1>();
      release(previous, index > 0);
      previous = ring_;
      ring_.advance();
    }
    ptx::wgmma_wait_group<0>();
    ptx::pin_registers(sums);
    release(previous, true);
  }

  __device__ void add_low_rank(float (&sums)[kTileSums]) {
    for_each_rank_stage(arguments_.product.live_ranks, [&](int, unsigned steps) {
      ring_.wait_until_full();
#pragma unroll 1
      for (; steps != 0; steps &= steps - 1) {
        ptx::pin_registers(sums);
        ptx::wgmma_fence();
        multiply_step<T>(sums, __ffs(steps) - 1);
        ptx::wgmma_commit_group();
        ptx::wgmma_wait_group<0>();
        ptx::pin_registers(sums);
      }
      release(ring_, true);
      ring_.advance();
    });
  }

  const Arguments& arguments_;
  RingCursor ring_;
  std::byte* staging_;
  float4* affine_;
  std::uint64_t tokens_;
  std::uint64_t channels_;
};

template <class T>
__global__ void __maxnreg__(kLaunchRegisters) wgmma_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) std::byte swizzled_shared[];
  __shared__ RingBarriers<kStages> barriers;
  const int warp = warp_index();
  ptx::griddepcontrol_launch_dependents();
  if (warp == 0) barriers.init(1, kTileWarps * gridDim.x);
  __syncthreads();
  if (paired()) ptx::barrier_cluster_relaxed();

  std::byte* shared = ptx::computed_once(swizzled_shared);
  const RingCursor ring(*ptx::computed_once(&barriers), kStages);
  if (warp >= kTileWarps) {
    ptx::setmaxnreg_dec<kProducerRegisters>();
    if (warp == kTileWarps && ptx::elect_one()) produce(arguments, shared, ring);
  } else {
    ptx::setmaxnreg_inc<kConsumerRegisters>();
    Consumer<T>(arguments, shared, ring, warp).run();
  }
}

CUtensorMap map_of(const Operand& operand, Device device) {
  TensorView bytes(operand.data, DType::uint8, {operand.rows, operand.bytes}, device);
  bytes.strides[0] = operand.stride;
  return swizzled_matrix_map(bytes, kBoxRows);
}

}  // namespace

void wgmma_product(const Queue& queue, const Product& product, DType dtype, bool paired) {
  constexpr int kBandTiles = 16;
  const int cluster = paired ? 2 : 1;
  Arguments arguments{{map_of(product.activations, queue.device), map_of(product.weights, queue.device)},
                      {},
                      product,
                      {product.tiling.channel_tiles(), ceil_div(product.tiling.token_tiles(), cluster),
                       kBandTiles / cluster, ceil_div(product.activations.bytes, kRowBytes), 1}};
  if (product.live_ranks != 0) {
    arguments.low_rank = {map_of(product.low_rank, queue.device), map_of(product.up, queue.device)};
  }
  const int clusters =
      std::min(arguments.scheduler.tiles(), gpu_info(queue.device).multiprocessors / cluster);
  const Grid grid{dim3(cluster, clusters), kThreads, kStages * kStageBytes + kStagingBytes, cluster};
  with_type(dtype, [&]<class T>() { launch<wgmma_kernel<T>>(queue, grid, arguments); });
}

}  // namespace halfbyte::cuda::scaled
