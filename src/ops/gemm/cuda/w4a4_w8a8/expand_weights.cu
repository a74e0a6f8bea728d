// Widens the weights that the GEMM does not widen itself. A block takes a slab of a run of channels, which
// share the sectors of their scales.
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "ops/act_quant/cuda/rank_sum.cuh"
#include "ops/gemm/cuda/w4a4_w8a8/expansion.cuh"

namespace halfbyte::cuda::act_quant {
namespace {

constexpr int kWarpChannels = 8;
constexpr int kThreads = kRunChannels / kWarpChannels * kWarpThreads;

struct Arguments {
  Expansion expansion;
  RankSum rank_sum;
  int rows;
  int summing_blocks;  ///< The first blocks finish the down projection instead.
};

template <class T, int kWords>
__global__ void __launch_bounds__(kThreads) expand_kernel(const __grid_constant__ Arguments arguments) {
  const Expansion& expansion = arguments.expansion;
  ptx::griddepcontrol_launch_dependents();
  const int block = blockIdx.x - arguments.summing_blocks;
  if (block < 0) {
    ptx::griddepcontrol_wait();
    return sum_ranks<T>(arguments.rank_sum, arguments.rows, arguments.summing_blocks);
  }
  const WeightPiece<T, kWords, kWarpChannels> piece(
      expansion, block / expansion.slabs() * kRunChannels + warp_index() * kWarpChannels,
      block % expansion.slabs());
  ptx::griddepcontrol_wait();  // An earlier GEMM may still be reading the same workspace.
  piece.store();
  for (int i = threadIdx.x; block == 0 && i <= expansion.plan.late_tiles; i += kThreads)
    expansion.counters[i] = 0;
}

}  // namespace

void run(const Queue& queue, const Expansion& expansion, const RankSum& rank_sum, int rows, DType dtype) {
  const Arguments arguments{
      expansion, rank_sum, rows,
      ceil_div(rows, kThreads / LowRank::kRanksPerScale) * ceil_div(rank_sum.rank, LowRank::kRanksPerScale)};
  const int channels = std::min(expansion.plan.early_tiles * kTileChannels, expansion.layout.rows);
  const Grid grid{dim3(arguments.summing_blocks + channels / kRunChannels * expansion.slabs()), kThreads};
  with_type(dtype, [&]<class T>() {
    if (expansion.fp8) return launch<expand_kernel<T, 2>>(queue, grid, arguments);
    launch<expand_kernel<T, 1>>(queue, grid, arguments);
  });
}

}  // namespace halfbyte::cuda::act_quant
