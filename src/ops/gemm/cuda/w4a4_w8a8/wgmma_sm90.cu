// The product on Hopper, with both operands in shared memory.
//
// Blocks are persistent. One producer thread feeds a ring with the copy engine; a stage is 128 bytes of K for
// a tile's tokens and channels. Two consumer warpgroups each multiply 64 tokens, scale the sums, and go on
// adding to them from the stages of the low-rank branch. Meanwhile the producer's three neighbouring warps
// fetch what the epilogue will need, and store what the last one left.
//
// Alone, a block would ask L2 for 47 bytes a cycle, which is more than its share. So two blocks of a cluster
// take the same channels, and each copies half of the weights into both.
#include "device/cuda/ptx/cluster.cuh"
#include "device/cuda/ptx/cp_async.cuh"
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "device/cuda/ptx/tma.cuh"
#include "device/cuda/ptx/wgmma.cuh"
#include "device/cuda/ring.cuh"
#include "device/cuda/tensor_map.h"
#include "ops/gemm/cuda/w4a4_w8a8/epilogue.cuh"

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
constexpr int kFetchingThreads = 3 * kWarpThreads;

struct Shared {
  std::byte stages[kStages][kStageBytes];
  StageMemory epilogue;
  TileConstants constants;
  RingBarriers<kStages> stage_barriers;
  RingBarriers<1> constant_barriers;
};
static_assert(sizeof(Shared) <= 227 * 1024);

struct OperandMaps {
  CUtensorMap tokens;
  CUtensorMap channels;
};

struct Arguments {
  OperandMaps main;
  OperandMaps low_rank;
  Product product;
  TileTurns turns;

  __device__ Tile tile(int turn) const { return turns.tile(product.tiling, turn, blockIdx.x); }
};

/// The grid is (blocks of a cluster, clusters).
__device__ inline bool paired() { return gridDim.x > 1; }

template <class Function>
__device__ void for_each_turn(const Arguments& arguments, Function function) {
#pragma unroll 1
  for (int turn = blockIdx.y; turn < arguments.turns.count(); turn += gridDim.y) function(turn);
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

__device__ void produce(const Arguments& arguments, Shared& shared) {
  RingCursor ring(shared.stage_barriers, kStages);
  ptx::prefetch_tensormap(arguments.main.tokens);
  ptx::prefetch_tensormap(arguments.main.channels);
  for_each_turn(arguments, [&](int turn) {
    const Tile tile = arguments.tile(turn);
    const int halves = arguments.turns.halved(turn) ? 1 : 2;
    ptx::griddepcontrol_wait();
    const auto load = [&](const OperandMaps& maps, int index) {
      std::byte* stage = shared.stages[ring.stage()];
      ring.wait_until_empty();
      ring.expect_bytes((1 + halves) * kBoxBytes);
      ptx::cp_async_bulk_tensor_2d(stage, maps.tokens, {index * kRowBytes, tile.first_token},
                                   ring.full_barrier());
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (half == halves) break;
        std::byte* box = stage + (1 + half) * kBoxBytes;
        const int2 corner{index * kRowBytes, tile.first_channel + half * kBoxRows};
        if (!paired()) {
          ptx::cp_async_bulk_tensor_2d(box, maps.channels, corner, ring.full_barrier());
        } else if ((half + index) % 2 == blockIdx.x) {
          ptx::cp_async_bulk_tensor_2d_multicast(box, maps.channels, corner, ring.full_barrier(), 0b11);
        }
      }
      ring.advance();
    };
#pragma unroll 1
    for (int index = 0; index < arguments.turns.scheduler.stages; ++index) load(arguments.main, index);
    for_each_rank_stage(arguments.product.live_ranks,
                        [&](int index, unsigned) { load(arguments.low_rank, index); });
  });
  if (paired()) ring.wait_until_all_empty();
}

__device__ void serve_epilogues(const Arguments& arguments, Shared& shared) {
  const int thread = threadIdx.x - (kThreads - kFetchingThreads);
  RingCursor ring(shared.constant_barriers, 1);
  ptx::griddepcontrol_wait();
  for_each_turn(arguments, [&](int turn) {
    const Tile tile = arguments.tile(turn);
    shared.constants.fill(arguments.product, tile, thread, kFetchingThreads);
    shared.epilogue.fill(arguments.product.finish, tile, thread, kFetchingThreads);
    ptx::cp_async_commit_group();
    ptx::cp_async_wait_group<0>();
    ring.publish_as_thread();
    ring.advance();
    ring.wait_until_empty();
    shared.epilogue.drain(arguments.product.finish, tile, thread, kFetchingThreads);
    ptx::bar_sync<2, kFetchingThreads>();
  });
}

template <class T>
class Consumer {
 public:
  __device__ Consumer(const Arguments& arguments, Shared& shared, int warp)
      : arguments_(arguments),
        shared_(shared),
        ring_(shared.stage_barriers, kStages),
        tokens_(ptx::swizzled_descriptor(ptx::shared_address(shared.stages[0] + warp / 4 * kBoxBytes / 2))),
        channels_(ptx::swizzled_descriptor(ptx::shared_address(shared.stages[0] + kBoxBytes))) {}

  /// Left as a function, it would make ptxas serialize the products (C7510).
  __device__ __forceinline__ void run() {
    const Product& product = arguments_.product;
    RingCursor constants(shared_.constant_barriers, 1);
    ptx::griddepcontrol_wait();
    for_each_turn(arguments_, [&](int turn) {
      const bool halved = arguments_.turns.halved(turn);
      float sums[kTileSums];
      if (product.kind == OperandKind::int8) {
        int exact[kTileSums];
        multiply<std::int8_t>(exact, halved);
        constants.wait_until_full();
        integers_to_floats(exact, product, shared_.constants.tile(), sums);
      } else {
        product.kind == OperandKind::e4m3 ? multiply<__nv_fp8_e4m3>(sums, halved) : multiply<T>(sums, halved);
        constants.wait_until_full();
      }
      held_.store();
      scale_sums(sums, shared_.constants);
      add_low_rank(sums);
      Finisher<T>(product, shared_.constants.tile(), shared_.epilogue).run(sums, held_);
      constants.release_as_thread();
      constants.advance();
    });
    held_.store();
  }

 private:
  template <class Element, int kChannels, class Sum>
  __device__ void multiply_step(Sum (&sums)[kTileSums], int step) const {
    const unsigned offset = ring_.stage() * kStageBytes + step * kStepBytes;
    ptx::wgmma_shared<Element, kChannels>(sums, ptx::advance_descriptor(tokens_, offset),
                                          ptx::advance_descriptor(channels_, offset));
  }

  __device__ void release(const RingCursor& stage, bool condition) const {
    paired() ? stage.release_in_pair_if(condition) : stage.release_if(condition);
  }

  template <class Element, class Sum>
  __device__ void multiply(Sum (&sums)[kTileSums], bool halved) {
#pragma unroll
    for (Sum& sum : sums) sum = 0;
    ptx::pin_registers(sums);
    halved ? multiply<Element, kTileChannels / 2>(sums) : multiply<Element, kTileChannels>(sums);
  }

  template <class Element, int kChannels, class Sum>
  __device__ void multiply(Sum (&sums)[kTileSums]) {
    RingCursor previous = ring_;
#pragma unroll 1
    for (int index = 0; index < arguments_.turns.scheduler.stages; ++index) {
      ring_.wait_until_full();
      ptx::wgmma_fence();
#pragma unroll
      for (int step = 0; step < kSteps; ++step) multiply_step<Element, kChannels>(sums, step);
      ptx::wgmma_commit_group();
      ptx::wgmma_wait_group<1>();
      release(previous, index > 0);
      if (index < HeldOutput<T>::kVectors) held_.store(1 << index);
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
        multiply_step<T, kTileChannels>(sums, __ffs(steps) - 1);
        ptx::wgmma_commit_group();
        ptx::wgmma_wait_group<0>();
        ptx::pin_registers(sums);
      }
      release(ring_, true);
      ring_.advance();
    });
  }

  const Arguments& arguments_;
  Shared& shared_;
  RingCursor ring_;
  std::uint64_t tokens_;
  std::uint64_t channels_;
  HeldOutput<T> held_;
};

template <class T>
__global__ void __maxnreg__(kLaunchRegisters) wgmma_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) std::byte swizzled_shared[];
  auto& shared = *reinterpret_cast<Shared*>(ptx::computed_once(swizzled_shared));
  const int warp = warp_index();
  ptx::griddepcontrol_launch_dependents();
  if (warp == 0) shared.stage_barriers.init(1, kTileWarps * gridDim.x);
  if (warp == 1) shared.constant_barriers.init(kFetchingThreads, kTileThreads);
  __syncthreads();
  if (paired()) ptx::barrier_cluster_relaxed();

  if (warp >= kTileWarps) {
    ptx::setmaxnreg_dec<kProducerRegisters>();
    if (warp > kTileWarps) {
      serve_epilogues(arguments, shared);
    } else if (ptx::elect_one()) {
      produce(arguments, shared);
    }
  } else {
    ptx::setmaxnreg_inc<kConsumerRegisters>();
    Consumer<T>(arguments, shared, warp).run();
  }
}

CUtensorMap map_of(const Operand& operand, Device device) {
  TensorView bytes(operand.data, DType::uint8, {operand.rows, operand.bytes}, device);
  bytes.strides[0] = operand.stride;
  return swizzled_matrix_map(bytes, kBoxRows);
}

}  // namespace

void wgmma_product(const Queue& queue, const Product& product, DType dtype, bool paired) {
  const int cluster = paired ? 2 : 1;
  const int clusters = gpu_info(queue.device).multiprocessors / cluster;
  const int first_halvable =
      product.finish.stage == Finish::Stage::requantize ? product.tiling.first_fine_tile() : 0;
  Arguments arguments{{map_of(product.activations, queue.device), map_of(product.weights, queue.device)},
                      {},
                      product,
                      TileTurns::of(product.tiling, ceil_div(product.activations.bytes, kRowBytes), cluster,
                                    clusters, first_halvable)};
  if (product.live_ranks != 0) {
    arguments.low_rank = {map_of(product.low_rank, queue.device), map_of(product.up, queue.device)};
  }
  const Grid grid{dim3(cluster, std::min(arguments.turns.count(), clusters)), kThreads, sizeof(Shared),
                  cluster};
  with_type(dtype, [&]<class T>() { launch<wgmma_kernel<T>>(queue, grid, arguments); });
}

}  // namespace halfbyte::cuda::scaled
