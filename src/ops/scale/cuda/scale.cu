#include "device/cuda/float_rows.cuh"
#include "device/cuda/launch.h"
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "ops/scale/scale.h"

namespace halfbyte::cuda {
namespace {

constexpr int kThreads = 512;

struct Arguments {
  FloatRows x;
  float factor;
};

/// One block takes one row.
__global__ void scale_kernel(const __grid_constant__ Arguments arguments) {
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();
  for (int column = threadIdx.x * 4; column < arguments.x.width; column += kThreads * 4) {
    Vec4 values = arguments.x.load<false>(blockIdx.x, column);
#pragma unroll
    for (float& value : values.at) value *= arguments.factor;
    arguments.x.store<false>(blockIdx.x, column, values);
  }
}

}  // namespace

void scale(const TensorView& x, float factor, Stream stream) {
  launch<scale_kernel>({x.device, stream}, {dim3(x.shape[0]), kThreads}, Arguments{FloatRows(x), factor});
}

}  // namespace halfbyte::cuda
