// The pass over activations that needs no whole row. A block takes one split of the columns, for 32 ranks,
// and each of its warps 16 rows. A thread copies its own words of the next fragments into its own part of
// shared memory, so the loop has no barrier.
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "ops/act_quant/cuda/fragment.cuh"

namespace halfbyte::cuda::act_quant {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpThreads;
constexpr int kStages = 3;

struct Shared {
  Split<GroupPass::kSplitColumns> split;
  uint4 fragments[kStages][4][kThreads];
};

/// The grid is (splits * row blocks, runs of ranks).
template <class T>
__global__ void __launch_bounds__(kThreads, 2) group_pass_kernel(const __grid_constant__ GroupPass pass) {
  extern __shared__ uint4 memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  const int splits = ceil_div(pass.x.width, GroupPass::kSplitColumns);
  const int split = blockIdx.x % splits;
  const int first_row = (blockIdx.x / splits * kWarps + warp_index()) * kFragmentRows;
  const int first_column = split * GroupPass::kSplitColumns;
  const int first_rank = blockIdx.y * kSplitRanks;
  const int columns = first_row < pass.rows ? min(GroupPass::kSplitColumns, pass.x.width - first_column) : 0;
  const bool quantizes = pass.quantizer.out.width > 0 && blockIdx.y == 0;
  const auto position = [&](int column) { return Position::of(first_row, pass.rows, first_column + column); };
  const auto row_of = [&](int half) {
    return static_cast<const T*>(pass.x.data) + position(0).nearest_row(half) * pass.x.stride +
           position(0).column(0);
  };
  const T* rows[] = {row_of(0), row_of(1)};
  const auto fetch = [&](int stage, int column) {
    auto& words = shared.fragments[stage];
    if (pass.x.aligned && column + kFragmentColumns <= columns) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        ptx::cp_async(&words[i][threadIdx.x], rows[i % 2] + column + i / 2 * kRunChannels);
    } else if (column < columns) {
      const Position at = position(column);
#pragma unroll 1
      for (int i = 0; i < 4; ++i)
        copy_eight(&words[i][threadIdx.x], pass.x, at.nearest_row(i % 2), at.column(i / 2));
    }
    ptx::cp_async_commit_group();
  };
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();

  shared.split.down.fill(pass.projection, first_rank, first_column, threadIdx.x, kThreads);
#pragma unroll 1
  for (int stage = 0; stage < kStages; ++stage) fetch(stage, stage * kFragmentColumns);
  if (quantizes) shared.split.smooth.fill(pass.quantizer.smooth, first_column, threadIdx.x, kThreads);
  ptx::cp_async_wait_group<kStages - 1>();
  __syncthreads();

  RankAccumulator<T> accumulator;
#pragma unroll 1
  for (int column = 0, stage = 0; column < columns;
       column += kFragmentColumns, stage = (stage + 1) % kStages) {
    const Position at = position(column);
    ptx::cp_async_wait_group<kStages - 1>();
    FragmentWords words;
#pragma unroll
    for (int i = 0; i < 4; ++i) words.at[i] = shared.fragments[stage][i][threadIdx.x];
    if (pass.projection.rank > 0) accumulator.add(shared.split.down, column, words);
    fetch(stage, column + kStages * kFragmentColumns);
    if (quantizes)
      quantize_fragment<T>(pass.quantizer, shared.split.smooth, first_column + column, at, words, pass.wide);
  }
  accumulator.store(pass.projection, first_rank, position(0), split);
}

}  // namespace

void run(const Queue& queue, const GroupPass& pass, DType dtype) {
  const dim3 blocks(
      ceil_div(pass.x.width, GroupPass::kSplitColumns) * ceil_div(pass.rows, kWarps * kFragmentRows),
      std::max(ceil_div(pass.projection.rank, kSplitRanks), 1));
  with_type(dtype, [&]<class T>() {
    launch<group_pass_kernel<T>>(queue, {blocks, kThreads, sizeof(Shared)}, pass);
  });
}

}  // namespace halfbyte::cuda::act_quant
