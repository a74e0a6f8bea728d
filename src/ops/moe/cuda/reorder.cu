// Gives each sorted row the input order of its expert. One block takes one row.
#include "device/cuda/launch.h"
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "ops/moe/kernels.h"

namespace halfbyte::cuda {
namespace {

constexpr int kThreads = 256;

struct Arguments {
  const std::uint16_t* x;
  std::uint16_t* out;
  std::int64_t x_stride;
  std::int64_t out_stride;
  const std::int32_t* orders;
  const std::int32_t* row_starts;
  int matrices;
  int columns;
};

__global__ void __launch_bounds__(kThreads) reorder_kernel(const __grid_constant__ Arguments arguments) {
  const int row = blockIdx.x;
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();
  if (row < arguments.row_starts[0] || row >= arguments.row_starts[arguments.matrices]) return;
  int matrix = 0;
  for (int end = arguments.matrices; end - matrix > 1;) {
    const int middle = (matrix + end) / 2;
    (arguments.row_starts[middle] <= row ? matrix : end) = middle;
  }
  const std::int32_t* order = arguments.orders + std::int64_t{matrix} * arguments.columns;
  const std::uint16_t* from = arguments.x + row * arguments.x_stride;
  std::uint16_t* to = arguments.out + row * arguments.out_stride;
#pragma unroll 4
  for (int column = threadIdx.x; column < arguments.columns; column += kThreads) {
    const int input = order[column];
    to[column] = input < 0 ? 0 : from[input];
  }
}

}  // namespace

void reorder_inputs(const ReorderCall& call) {
  const Arguments arguments{static_cast<const std::uint16_t*>(call.x.data),
                            static_cast<std::uint16_t*>(call.out.data),
                            call.x.strides[0],
                            call.out.strides[0],
                            static_cast<const std::int32_t*>(call.orders.data),
                            static_cast<const std::int32_t*>(call.row_starts.data),
                            static_cast<int>(call.orders.shape[0]),
                            static_cast<int>(call.orders.shape[1])};
  launch<reorder_kernel>({call.x.device, call.stream}, {dim3(call.x.shape[0]), kThreads}, arguments);
}

}  // namespace halfbyte::cuda
