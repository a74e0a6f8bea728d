// The pass over activations that needs no whole row. A warp takes 16 rows of one slice, for 32 ranks.
#include "cuda/ptx/griddepcontrol.cuh"
#include "cuda/scaled/patch.cuh"

namespace halfbyte::cuda::scaled {
namespace {

constexpr int kWarps = 4;

__device__ inline PatchWords load_patch(const Matrix& x, const Position& at) {
  PatchWords words;
  load_all(x, words.at, [&](int i) { return Cell{at.nearest_row(i % 2), at.column(i / 2)}; });
  return words;
}

/// The grid is (slices * row blocks, runs of ranks).
template <class T>
__global__ void __launch_bounds__(kWarps* kWarpThreads, 4)
    group_pass_kernel(const __grid_constant__ GroupPass pass) {
  const int slices = ceil_div(pass.x.width, GroupPass::kSliceColumns);
  const int slice = blockIdx.x % slices;
  const int first_row = (blockIdx.x / slices * kWarps + warp_index()) * kPatchRows;
  const int first_column = slice * GroupPass::kSliceColumns;
  const int patches = ceil_div(min(GroupPass::kSliceColumns, pass.x.width - first_column), kPatchColumns);
  const auto position = [&](int patch) {
    return Position::of(first_row, pass.rows, first_column + patch * kPatchColumns);
  };
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();
  if (first_row >= pass.rows) return;

  using Accumulator = RankAccumulator<T>;
  Accumulator accumulator(pass.projection, blockIdx.y * Accumulator::kRanks);
  // Two patches are always on their way from memory.
  PatchWords next = load_patch(pass.x, position(0));
  PatchWords after_next = load_patch(pass.x, position(1));
#pragma unroll 1
  for (int patch = 0; patch < patches; ++patch) {
    const Position at = position(patch);
    const PatchWords words = next;
    next = after_next;
    if (patch + 2 < patches) after_next = load_patch(pass.x, position(patch + 2));
    if (pass.projection.rank > 0) accumulator.add(at, words);
    if (pass.quantizer.out.data != nullptr && blockIdx.y == 0) quantize_patch<T>(pass.quantizer, at, words);
  }
  accumulator.store(position(0), slice);
}

}  // namespace

void run(const Queue& queue, const GroupPass& pass, DType dtype) {
  const dim3 blocks(
      ceil_div(pass.x.width, GroupPass::kSliceColumns) * ceil_div(pass.rows, kWarps * kPatchRows),
      std::max(ceil_div(pass.projection.rank, RankAccumulator<half>::kRanks), 1));
  with_type(dtype, [&]<class T>() {
    launch<group_pass_kernel<T>>(queue, {blocks, kWarps * kWarpThreads}, pass);
  });
}

}  // namespace halfbyte::cuda::scaled
