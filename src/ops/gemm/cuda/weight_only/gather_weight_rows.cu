// Looks up rows of dense weights in the tile layout, so that an embedding and a tied head share one copy.
#include "device/cuda/numeric.cuh"
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "ops/gemm/cuda/weight_only/kernels.h"

namespace halfbyte::cuda {
namespace {

constexpr int kThreads = 256;

struct Arguments {
  const std::byte* tiles;
  TileLayout layout;
  const std::int32_t* indices;
  void* out;
  DType out_dtype;
  int features;
};

/// The grid is (rows, runs of columns).
template <class T>
__global__ void gather_weight_rows_kernel(const __grid_constant__ Arguments arguments) {
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();
  const int column = blockIdx.y * kThreads + threadIdx.x;
  if (column >= arguments.features) return;
  const int channel = arguments.indices[blockIdx.x];
  const std::byte* tile =
      arguments.tiles + arguments.layout.tile_offset(channel / kTileChannels, column / kTileColumns);
  const float weight =
      reinterpret_cast<const T*>(tile)[code_bit(16, channel % kTileChannels, column % kTileColumns) / 16];
  const std::int64_t index = std::int64_t{blockIdx.x} * arguments.features + column;
  if (arguments.out_dtype == DType::float16) {
    static_cast<half*>(arguments.out)[index] = weight;
  } else if (arguments.out_dtype == DType::bfloat16) {
    static_cast<nv_bfloat16*>(arguments.out)[index] = weight;
  } else {
    static_cast<float*>(arguments.out)[index] = weight;
  }
}

}  // namespace

void gather_weight_rows(const GatherCall& call, const std::byte* tiles, const TileLayout& layout,
                        DType dtype) {
  const Arguments arguments{
      tiles,         layout,         static_cast<const std::int32_t*>(call.indices.data),
      call.out.data, call.out.dtype, static_cast<int>(call.out.shape[1])};
  const Grid grid{dim3(call.out.shape[0], ceil_div(arguments.features, kThreads)), kThreads};
  with_type(dtype, [&]<class T>() {
    launch<gather_weight_rows_kernel<T>>({call.out.device, call.stream}, grid, arguments);
  });
}

}  // namespace halfbyte::cuda
