#include "core/arithmetic.h"
#include "device/cuda/float_rows.cuh"
#include "device/cuda/launch.h"
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "ops/scale/scale.h"

namespace halfbyte::cuda {
namespace {

constexpr int kThreads = 512;

struct Arguments {
  FloatRows x;
  FloatRows y;
  FloatRows norm_weight;
  float norm_epsilon;
  bool adds;
  float factor;
  float soft_cap;
};

template <bool kWhole>
__device__ float inverse_rms(const Arguments& a) {
  __shared__ float warp_sums[kThreads / kWarpThreads];
  float squares = 0;
#pragma unroll 4
  for (int column = threadIdx.x * 4; column < a.x.width; column += kThreads * 4) {
    const Vec4 values = a.x.load<kWhole>(blockIdx.x, column);
#pragma unroll
    for (const float value : values.at) squares = fmaf(value, value, squares);
  }
  squares = warp_sum(squares);
  if (lane_index() == 0) warp_sums[threadIdx.x / kWarpThreads] = squares;
  __syncthreads();
  squares = warp_sum<kThreads / kWarpThreads>(warp_sums[lane_index() % (kThreads / kWarpThreads)]);
  return rsqrtf(squares / static_cast<float>(a.x.width) + a.norm_epsilon);
}

/// The grid is (rows, blocks of a row). With a norm, a row has one.
template <bool kWhole>
__global__ void __launch_bounds__(kThreads) scale_kernel(const __grid_constant__ Arguments a) {
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();
  const float inverse = a.norm_weight ? inverse_rms<kWhole>(a) : 1;
  for (int column = (blockIdx.y * kThreads + threadIdx.x) * 4; column < a.x.width;
       column += gridDim.y * kThreads * 4) {
    Vec4 values = a.x.load<kWhole>(blockIdx.x, column);
    const Vec4 weights = a.norm_weight ? a.norm_weight.load<kWhole>(0, column) : Vec4{{1, 1, 1, 1}};
    const Vec4 earlier = a.adds ? a.y.load<kWhole>(blockIdx.x, column) : Vec4{};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      values.at[i] = fmaf(values.at[i] * inverse, weights.at[i], earlier.at[i]) * a.factor;
      if (a.soft_cap != 0) values.at[i] = a.soft_cap * tanhf(values.at[i] / a.soft_cap);
    }
    a.y.store<kWhole>(blockIdx.x, column, values);
  }
}

}  // namespace

void scale(const ScaleCall& call) {
  const Arguments a{FloatRows(call.x), FloatRows(call.y), FloatRows(call.norm_weight),
                    call.norm_epsilon, call.adds,         call.factor,
                    call.soft_cap};
  const Queue queue{call.x.device, call.stream};
  const Grid grid{dim3(call.x.shape[0], call.norm_weight ? 1 : ceil_div(a.x.width, 4 * kThreads)), kThreads};
  if (a.x.in_units_of(4) && a.y.in_units_of(4) && a.norm_weight.in_units_of(4))
    return launch<scale_kernel<true>>(queue, grid, a);
  launch<scale_kernel<false>>(queue, grid, a);
}

}  // namespace halfbyte::cuda
