// The GEMM on Hopper, with both operands in shared memory.
//
// Blocks are persistent. One producer thread feeds a ring with TMA; a stage is 128 bytes of K for
// a tile's tokens and channels. Two consumer warpgroups each multiply 64 tokens, scale the accumulators, and
// go on adding to them from the stages of the low-rank branch and of any residual. Meanwhile the producer's
// three neighbouring warps fetch what the epilogue will need, and store what the last one left.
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

namespace halfbyte::cuda::act_quant {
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
  CUtensorMap residual;
  bool copies_residual;  ///< A stage of it is a subtile, in two boxes. The epilogue then adds none.
  Gemm gemm;
  TileTasks tasks;

  __device__ Tile tile(int task) const { return tasks.tile(gemm.tiling, task, blockIdx.x); }
};

/// The grid is (blocks of a cluster, clusters).
__device__ inline bool paired() { return gridDim.x > 1; }

template <class Function>
__device__ void for_each_task(const Arguments& arguments, Function function) {
#pragma unroll 1
  for (int task = blockIdx.y; task < arguments.tasks.count(); task += gridDim.y) function(task);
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
  for_each_task(arguments, [&](int task) {
    const Tile tile = arguments.tile(task);
    const int halves = arguments.tasks.halved(task) ? 1 : 2;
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
    for (int index = 0; index < arguments.tasks.scheduler.stages; ++index) load(arguments.main, index);
    for_each_rank_stage(arguments.gemm.live_ranks,
                        [&](int index, unsigned) { load(arguments.low_rank, index); });
#pragma unroll 1
    for (int half = 0; arguments.copies_residual && half < halves; ++half) {
      ring.wait_until_empty();
      ring.expect_bytes(2 * kBoxBytes);
#pragma unroll
      for (int box = 0; box < 2; ++box) {
        const int2 corner{2 * tile.first_channel + (2 * half + box) * kRowBytes, tile.first_token};
        ptx::cp_async_bulk_tensor_2d(shared.stages[ring.stage()] + box * kBoxBytes, arguments.residual,
                                     corner, ring.full_barrier());
      }
      ring.advance();
    }
  });
  if (paired()) ring.wait_until_all_empty();
}

template <class T>
__device__ void serve_epilogues(const Arguments& arguments, Shared& shared) {
  const int thread = threadIdx.x - (kThreads - kFetchingThreads);
  RingCursor ring(shared.constant_barriers, 1);
  ptx::griddepcontrol_wait();
  for_each_task(arguments, [&](int task) {
    const Tile tile = arguments.tile(task);
    shared.constants.fill(arguments.gemm, tile, thread, kFetchingThreads);
    shared.epilogue.fill<T>(arguments.gemm, tile, thread, kFetchingThreads);
    ptx::cp_async_commit_group();
    ptx::cp_async_wait_group<0>();
    ring.publish_as_thread();
    ring.advance();
    ring.wait_until_empty();
    shared.epilogue.drain(arguments.gemm.finish, tile, thread, kFetchingThreads);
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

  /// Left as a function, it would make ptxas serialize the wgmma instructions (C7510).
  __device__ __forceinline__ void run() {
    const Gemm& gemm = arguments_.gemm;
    RingCursor constants(shared_.constant_barriers, 1);
    ptx::griddepcontrol_wait();
#pragma unroll 1
    for (int task = blockIdx.y; task < arguments_.tasks.count(); task += gridDim.y) {
      const bool halved = arguments_.tasks.halved(task);
      float accumulators[kTileAccumulators];
      if (gemm.kind == OperandKind::int8) {
        int exact[kTileAccumulators];
        multiply<std::int8_t>(exact, halved);
        constants.wait_until_full();
        integers_to_floats(exact, gemm, shared_.constants.tile(), accumulators);
      } else {
        gemm.kind == OperandKind::e4m3 ? multiply<__nv_fp8_e4m3>(accumulators, halved)
                                       : multiply<T>(accumulators, halved);
        constants.wait_until_full();
      }
      held_.store();
      scale_accumulators(accumulators, shared_.constants);
      add_low_rank(accumulators);
      apply_residual_gate(accumulators, gemm.finish, shared_.epilogue);
      if (arguments_.copies_residual) add_residual<0>(accumulators);
      if (arguments_.copies_residual && !halved) add_residual<1>(accumulators);
      Finisher<T>(gemm, shared_.constants.tile(), shared_.epilogue).run(accumulators, held_);
      constants.release_as_thread();
      constants.advance();
    }
    held_.store();
  }

 private:
  template <class Element, int kChannels, class Sum>
  __device__ void multiply_step(Sum (&accumulators)[kTileAccumulators], int step) const {
    const unsigned offset = ring_.stage() * kStageBytes + step * kStepBytes;
    ptx::wgmma_shared<Element, kChannels>(accumulators, ptx::advance_descriptor(tokens_, offset),
                                          ptx::advance_descriptor(channels_, offset));
  }

  __device__ void release(const RingCursor& stage, bool condition) const {
    paired() ? stage.release_in_pair_if(condition) : stage.release_if(condition);
  }

  template <class Element, class Sum>
  __device__ void multiply(Sum (&accumulators)[kTileAccumulators], bool halved) {
#pragma unroll
    for (Sum& sum : accumulators) sum = 0;
    ptx::pin_registers(accumulators);
    halved ? multiply<Element, kTileChannels / 2>(accumulators)
           : multiply<Element, kTileChannels>(accumulators);
  }

  template <class Element, int kChannels, class Sum>
  __device__ void multiply(Sum (&accumulators)[kTileAccumulators]) {
    RingCursor previous = ring_;
#pragma unroll 1
    for (int index = 0; index < arguments_.tasks.scheduler.stages; ++index) {
      ring_.wait_until_full();
      ptx::wgmma_fence();
#pragma unroll
      for (int step = 0; step < kSteps; ++step) multiply_step<Element, kChannels>(accumulators, step);
      ptx::wgmma_commit_group();
      ptx::wgmma_wait_group<1>();
      release(previous, index > 0);
      if (index < HeldOutput<T>::kVectors) held_.store(1 << index);
      previous = ring_;
      ring_.advance();
    }
    ptx::wgmma_wait_group<0>();
    ptx::pin_registers(accumulators);
    release(previous, true);
  }

  __device__ void add_low_rank(float (&accumulators)[kTileAccumulators]) {
    for_each_rank_stage(arguments_.gemm.live_ranks, [&](int, unsigned steps) {
      ring_.wait_until_full();
#pragma unroll 1
      for (; steps != 0; steps &= steps - 1) {
        ptx::pin_registers(accumulators);
        ptx::wgmma_fence();
        multiply_step<T, kTileChannels>(accumulators, __ffs(steps) - 1);
        ptx::wgmma_commit_group();
        ptx::wgmma_wait_group<0>();
        ptx::pin_registers(accumulators);
      }
      release(ring_, true);
      ring_.advance();
    });
  }

  template <int kSubtile>
  __device__ void add_residual(float (&accumulators)[kTileAccumulators]) {
    const int row = threadIdx.x / kWarpThreads * kFragmentRows + lane_index() / 4;
    const std::byte* first = shared_.stages[ring_.stage()] + row * kRowBytes;
    ring_.wait_until_full();
#pragma unroll
    for (int i = 0; i < 2 * kSubtileRuns; ++i) {
      const int run = i / 2;
      const int vector = (run % 2 * 4 + lane_index() % 4) ^ row % 8;  // TMA's swizzle.
      const Eight v = unpack<T>(
          reinterpret_cast<const uint4*>(first + run / 2 * kBoxBytes + i % 2 * 8 * kRowBytes)[vector]);
#pragma unroll
      for (int j = 0; j < 8; ++j) accumulators[sum_index(kSubtile * kSubtileRuns + run, i % 2, j)] += v[j];
    }
    release(ring_, true);
    ring_.advance();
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
      serve_epilogues<T>(arguments, shared);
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

void launch_wgmma(const Queue& queue, const Gemm& gemm, DType dtype, bool paired) {
  const int cluster = paired ? 2 : 1;
  const int clusters = gpu_info(queue.device).multiprocessors / cluster;
  const int first_halvable =
      gemm.finish.stage == Finish::Stage::requantize ? gemm.tiling.first_fine_tile() : 0;
  Arguments arguments{.main = {map_of(gemm.activations, queue.device), map_of(gemm.weights, queue.device)},
                      .gemm = gemm,
                      .tasks = TileTasks::of(gemm.tiling, ceil_div(gemm.activations.bytes, kRowBytes),
                                             cluster, clusters, first_halvable)};
  const Matrix& operand = gemm.finish.operand;
  if (gemm.finish.combine == Combine::residual && operand.aligned && !operand.float32) {
    arguments.residual =
        map_of({operand.data, 2 * operand.stride, gemm.tiling.tokens, 2 * operand.width}, queue.device);
    arguments.copies_residual = true;
    arguments.gemm.finish.combine = Combine::none;
  }
  if (gemm.live_ranks != 0) {
    arguments.low_rank = {map_of(gemm.low_rank, queue.device), map_of(gemm.up, queue.device)};
  }
  const Grid grid{dim3(cluster, std::min(arguments.tasks.count(), clusters)), kThreads, sizeof(Shared),
                  cluster};
  with_type(dtype, [&]<class T>() { launch<wgmma_kernel<T>>(queue, grid, arguments); });
}

}  // namespace halfbyte::cuda::act_quant
