// Dense GEMMs of many rows on Hopper, for plain operands and weights [N, K]. A block takes a tile of 128
// by 128: TMA fills a ring, and two warpgroups multiply 64 rows each. A low-rank GEMM's way
// down has few tiles and a long K, so there the blocks of a cluster divide K.
//
// A grouped `Linear` would pad all ranks to the largest. For 4096 rows of an RWKV-7 7.2B block on an H200
// that takes 289 us, against 176 here. Ranks of equal sum would still take 187.
#include "device/cuda/cluster_sum.cuh"
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "device/cuda/ptx/tma.cuh"
#include "device/cuda/ptx/wgmma.cuh"
#include "device/cuda/ring.cuh"
#include "device/cuda/tensor_map.h"
#include "ops/dense_gemm/cuda/arguments.cuh"

namespace halfbyte::cuda {
namespace {

constexpr int kTile = rwkv::kGpuTileSize;
constexpr int kWarps = 8;
constexpr int kWarpRows = kTile / kWarps;
constexpr int kThreads = (kWarps + 1) * kWarpThreads;
constexpr int kStages = 3;
constexpr int kStageInputs = 64;
constexpr int kBoxBytes = kTile * kStageInputs * 2;

struct Stage {
  std::byte x[kBoxBytes];
  std::byte weight[kBoxBytes];
};

using WarpTile = float[kWarpRows][kTile + 8];

/// Once the stages are done with, the cluster's sum and the finished rows take their place.
union Shared {
  Stage stages[kStages];
  WarpTile all_accumulators[kWarps];
  struct {
    float4 inbox[(rwkv::kMaxDenseSplits - 1) * kWarpRows * kTile / 4];
    WarpTile accumulators[kWarps / 2];
  } divided;
};

struct Arguments {
  CUtensorMap x[rwkv::kMaxProducts];
  CUtensorMap weights[rwkv::kMaxProducts];
  DenseGemms products;
  int splits;
};

struct Barriers {
  RingBarriers<kStages> ring;
  ClusterSum<kWarps, kWarps> cluster_sum;
};

template <class T>
__device__ void multiply(float (&accumulators)[kTile / 2], const Shared& shared, RingCursor ring, int stages,
                         int warp) {
  const std::uint64_t x =
      ptx::swizzled_descriptor(ptx::shared_address(shared.stages[0].x + warp / 4 * kBoxBytes / 2));
  const std::uint64_t weight = ptx::swizzled_descriptor(ptx::shared_address(shared.stages[0].weight));
#pragma unroll
  for (float& sum : accumulators) sum = 0;
  ptx::pin_registers(accumulators);
#pragma unroll 1
  for (int i = 0; i < stages; ++i, ring.advance()) {
    ring.wait_until_full();
    ptx::wgmma_fence();
#pragma unroll
    for (int k = 0; k < kStageInputs; k += 16) {
      const unsigned offset = ring.stage() * sizeof(Stage) + 2 * k;
      ptx::wgmma_shared<T, kTile>(accumulators, ptx::advance_descriptor(x, offset),
                                  ptx::advance_descriptor(weight, offset));
    }
    ptx::wgmma_commit_group();
    ptx::wgmma_wait_group<0>();  // The loads set the pace, so a stage is given back at once.
    ring.release();
  }
  ptx::pin_registers(accumulators);
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2) dense_wgmma_kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) std::byte swizzled_shared[];
  __shared__ Barriers barriers;
  auto& shared = *reinterpret_cast<Shared*>(swizzled_shared);
  const int warp = warp_index();
  ptx::griddepcontrol_launch_dependents();
  if (warp == 0) barriers.ring.init(1, kWarps);
  if (warp == 1) barriers.cluster_sum.init();

  const int split = blockIdx.x % a.splits;
  const DenseGemms::Share share = a.products.share(blockIdx.x / a.splits);
  const DenseGemm& p = share.product;
  const int first_row = share.row_tile * kTile;
  const int first_column = share.column_tile * kTile;
  const int all_stages = ceil_div(p.x.width, kStageInputs);
  const int first_stage = split * all_stages / a.splits;
  const int stages = (split + 1) * all_stages / a.splits - first_stage;
  RingCursor ring(barriers.ring, kStages);
  __syncthreads();

  if (warp == kWarps) {
    if (ptx::elect_one()) {
      const auto load = [&](const CUtensorMap& map, std::byte* to, int stage, int row, const RingCursor& at) {
        ptx::cp_async_bulk_tensor_2d(to, map, {(first_stage + stage) * kStageInputs, row}, at.full_barrier());
      };
      const auto load_weight = [&](int stage, const RingCursor& at) {
        at.expect_bytes(sizeof(Stage));
        load(a.weights[share.index], shared.stages[at.stage()].weight, stage, first_column, at);
      };
      ptx::prefetch_tensormap(a.x[share.index]);
      const int early_stages = a.products.constant_weights ? min(stages, kStages) : 0;
      RingCursor early = ring;
      for (int i = 0; i < early_stages; ++i, early.advance()) load_weight(i, early);
      ptx::griddepcontrol_wait();
      for (int i = 0; i < stages; ++i, ring.advance()) {
        ring.wait_until_empty();
        if (i >= early_stages) load_weight(i, ring);
        load(a.x[share.index], shared.stages[ring.stage()].x, i, first_row, ring);
      }
    }
    __syncwarp();
    if (a.splits > 1) barriers.cluster_sum.stand_by();
    return;
  }

  const int warp_row = first_row + warp * kWarpRows;
  const int rows = min(kWarpRows, a.products.rows - warp_row);
  const int column = first_column + 4 * lane_index();
  ptx::griddepcontrol_wait();
  p.prefetch_rows(warp_row, rows, column);
  float accumulators[kTile / 2];
  multiply<T>(accumulators, shared, ring, stages, warp);
  if (a.splits == 1) {
    ptx::bar_sync<1, kWarps * kWarpThreads>();
  } else if (!barriers.cluster_sum.add(accumulators, shared.divided.inbox, split, a.splits, warp)) {
    return;
  }

  WarpTile& tile =
      a.splits == 1 ? shared.all_accumulators[warp] : shared.divided.accumulators[warp / a.splits];
#pragma unroll
  for (int i = 0; i < kTile / 4; ++i) {
    *reinterpret_cast<float2*>(&tile[lane_index() / 4 + i % 2 * 8][i / 2 * 8 + lane_index() % 4 * 2]) =
        make_float2(accumulators[2 * i], accumulators[2 * i + 1]);
  }
  __syncwarp();
  p.finish_rows(warp_row, rows, column, [&](int row) { return &tile[row][4 * lane_index()]; });
}

}  // namespace

void launch_dense_wgmma(const rwkv::ProductsCall& call, int splits) {
  Arguments arguments{.products = {call, [](const DenseGemm& p) { return ceil_div(p.y.width, kTile); }},
                      .splits = splits};
  for (int i = 0; i < call.count; ++i) {
    arguments.x[i] = swizzled_matrix_map(call.products[i].x, kTile);
    arguments.weights[i] = swizzled_matrix_map(call.products[i].weight, kTile);
  }
  const Queue queue{call.products[0].x.device, call.stream};
  const Grid grid{dim3(arguments.products.blocks(kTile).x * splits), kThreads, sizeof(Shared), splits};
  with_type(call.products[0].x.dtype,
            [&]<class T>() { launch<dense_wgmma_kernel<T>>(queue, grid, arguments); });
}

}  // namespace halfbyte::cuda
