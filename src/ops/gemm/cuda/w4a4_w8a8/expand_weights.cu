// Widens 4-bit weights for tensor cores that cannot read them. A block takes a run of rows, which share the
// sectors of their scales, and a thread one 16-byte vector in eight of them.
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "ops/act_quant/cuda/rank_sum.cuh"
#include "ops/gemm/cuda/w4a4_w8a8/kernels.h"

namespace halfbyte::cuda::act_quant {
namespace {

constexpr int kWarpRows = 8;
constexpr int kThreads = kRunChannels / kWarpRows * kWarpThreads;

/// The first blocks finish the down projection instead.
HALFBYTE_HOST_DEVICE int summing_blocks(const Expansion& expansion) {
  return ceil_div(expansion.rows, kThreads / LowRank::kRanksPerScale) *
         ceil_div(expansion.rank_sum.rank, LowRank::kRanksPerScale);
}

/// `kWords` words of codes fill a vector: two as E4M3, or one in 16 bits.
template <class T, int kWords>
__global__ void __launch_bounds__(kThreads) expand_kernel(const __grid_constant__ Expansion expansion) {
  using Words = Vector<std::uint32_t, kWords>;
  ptx::griddepcontrol_launch_dependents();
  const int block = blockIdx.x - summing_blocks(expansion);
  if (block < 0) {
    ptx::griddepcontrol_wait();
    return sum_ranks<T>(expansion.rank_sum, expansion.rows, summing_blocks(expansion));
  }
  const WeightLayout& layout = expansion.layout;
  const int row_vectors = layout.columns / (8 * kWords);
  const int row_blocks = ceil_div(row_vectors, kWarpThreads);
  const int first_channel = block / row_blocks * kRunChannels + warp_index() * kWarpRows;
  // Lanes past the end of a row repeat its last vector.
  const int vector = min(block % row_blocks * kWarpThreads + lane_index(), row_vectors - 1);
  const std::int64_t first = std::int64_t{stored_row(first_channel)} * row_vectors + vector;

  Words words[kWarpRows];
#pragma unroll
  for (int i = 0; i < kWarpRows; ++i)
    words[i] = reinterpret_cast<const Words*>(expansion.codes)[first + stored_row(i) * row_vectors];
  const std::int64_t group = vector * 8 * kWords / layout.group_size();
  const Eight scales = unpack<half>(
      *reinterpret_cast<const uint4*>(expansion.scales + group * layout.channels() + first_channel));
  const auto factors = *reinterpret_cast<const Vector<float, 8>*>(expansion.factors + first_channel);

  ptx::griddepcontrol_wait();  // An earlier GEMM may still be reading the same workspace.
#pragma unroll
  for (int i = 0; i < kWarpRows; ++i) {
    const float scale = scales[i] * factors.at[i];
    const auto values = [&](int word) {
      Eight v = decode_nibbles(layout.type, words[i].at[word]);
      v.update([&](float value, int) { return value * scale; });
      return v;
    };
    uint4& out = static_cast<uint4*>(expansion.out)[first + stored_row(i) * row_vectors];
    if constexpr (kWords == 2) {
      const uint2 low = pack_e4m3(values(0));
      const uint2 high = pack_e4m3(values(1));
      out = {low.x, low.y, high.x, high.y};
    } else {
      out = pack<T>(values(0));
    }
  }
}

}  // namespace

void run(const Queue& queue, const Expansion& expansion, DType dtype) {
  const WeightLayout& layout = expansion.layout;
  const int block_columns = kWarpThreads * (expansion.fp8 ? 16 : 8);
  const Grid grid{
      dim3(summing_blocks(expansion) + layout.rows / kRunChannels * ceil_div(layout.columns, block_columns)),
      kThreads};
  with_type(dtype, [&]<class T>() {
    if (expansion.fp8) return launch<expand_kernel<T, 2>>(queue, grid, expansion);
    launch<expand_kernel<T, 1>>(queue, grid, expansion);
  });
}

}  // namespace halfbyte::cuda::act_quant
