// Widens 4-bit weights for tensor cores that cannot read them. A block takes a run of rows, which share the
// sectors of their scales, and a thread 16 columns of four of them.
#include "cuda/ptx/griddepcontrol.cuh"
#include "cuda/scaled/values.cuh"

namespace halfbyte::cuda::scaled {
namespace {

constexpr int kWarpRows = 4;
constexpr int kThreads = kRunChannels / kWarpRows * kWarpThreads;
constexpr int kThreadColumns = 16;
constexpr int kBlockColumns = kWarpThreads * kThreadColumns;

template <class T>
__global__ void __launch_bounds__(kThreads) expand_kernel(const __grid_constant__ Expansion expansion) {
  const WeightLayout& layout = expansion.layout;
  const int first_row = blockIdx.x * kRunChannels + warp_index() * kWarpRows;
  const int column = blockIdx.y * kBlockColumns + lane_index() * kThreadColumns;
  const auto index_of = [&](int i) { return std::int64_t{first_row + i} * layout.columns + column; };
  ptx::griddepcontrol_launch_dependents();
  if (column >= layout.columns) return;

  uint2 words[kWarpRows];
  float scales[kWarpRows];
  const std::uint16_t* group =
      expansion.scales + std::int64_t{column / layout.group_size()} * layout.channels();
#pragma unroll
  for (int i = 0; i < kWarpRows; ++i) {
    const int channel = stored_row(first_row + i);
    words[i] = *reinterpret_cast<const uint2*>(expansion.codes + index_of(i) / 2);
    scales[i] = float(bit_cast<half>(group[channel])) * expansion.factors[channel];
  }

  ptx::griddepcontrol_wait();  // An earlier product may still be reading the same workspace.
#pragma unroll
  for (int i = 0; i < kWarpRows; ++i) {
    Eight v[] = {decode_nibbles(layout.type, words[i].x), decode_nibbles(layout.type, words[i].y)};
#pragma unroll
    for (Eight& eight : v) eight.update([&](float value, int) { return value * scales[i]; });
    if (expansion.fp8) {
      const uint2 low = pack_e4m3(v[0]);
      const uint2 high = pack_e4m3(v[1]);
      static_cast<uint4*>(expansion.out)[index_of(i) / 16] = {low.x, low.y, high.x, high.y};
    } else {
      static_cast<uint4*>(expansion.out)[index_of(i) / 8] = pack<T>(v[0]);
      static_cast<uint4*>(expansion.out)[index_of(i) / 8 + 1] = pack<T>(v[1]);
    }
  }
}

}  // namespace

void run(const Queue& queue, const Expansion& expansion, DType dtype) {
  const dim3 blocks(expansion.layout.rows / kRunChannels, ceil_div(expansion.layout.columns, kBlockColumns));
  with_type(dtype, [&]<class T>() { launch<expand_kernel<T>>(queue, {blocks, kThreads}, expansion); });
}

}  // namespace halfbyte::cuda::scaled
