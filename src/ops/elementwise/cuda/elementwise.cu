#include "core/arithmetic.h"
#include "device/cuda/float_rows.cuh"
#include "device/cuda/launch.h"
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "ops/elementwise/elementwise.h"

namespace halfbyte::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kBatch = 4;
constexpr int kBlockColumns = 4 * kThreads * kBatch;

/// out = x + y
struct Arguments {
  FloatRows x;
  FloatRows y;
  FloatRows out;
};

template <bool kWhole>
__global__ void __launch_bounds__(kThreads) add_kernel(const __grid_constant__ Arguments a) {
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();
  const int first = blockIdx.y * kBlockColumns + 4 * threadIdx.x;
  if (first >= a.x.width) return;
  uint4 bits[kBatch];
#pragma unroll
  for (int b = 0; b < kBatch; ++b) {
    const int column = first + b * 4 * kThreads;
    bits[b] = a.x.fetch<kWhole>(blockIdx.x, column < a.x.width ? column : first);
  }
#pragma unroll
  for (int b = 0; b < kBatch; ++b) {
    const int column = first + b * 4 * kThreads;
    if (column >= a.x.width) break;
    Vec4 values = to_vec4(bits[b], a.x.dtype);
    const Vec4 other = a.y.load<kWhole>(blockIdx.x, column);
#pragma unroll
    for (int i = 0; i < 4; ++i) values.at[i] += other.at[i];
    a.out.store<kWhole>(blockIdx.x, column, values);
  }
}

struct Counters {
  std::uint32_t* values;
  std::int64_t count;
  std::uint32_t amount;
};

__global__ void __launch_bounds__(kThreads) advance_kernel(const __grid_constant__ Counters counters) {
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();
  const std::int64_t i = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (i < counters.count) counters.values[i] += counters.amount;
}

}  // namespace

void add(const TensorView& x, const TensorView& y, const TensorView& out, Stream stream) {
  const Arguments a{FloatRows(x), FloatRows(y), FloatRows(out)};
  const Grid grid{dim3(x.shape[0], ceil_div(a.x.width, kBlockColumns)), kThreads};
  if (a.x.in_units_of(4) && a.y.in_units_of(4) && a.out.in_units_of(4)) {
    return launch<add_kernel<true>>({x.device, stream}, grid, a);
  }
  launch<add_kernel<false>>({x.device, stream}, grid, a);
}

void advance(const TensorView& counters, std::int32_t amount, Stream stream) {
  launch<advance_kernel>({counters.device, stream}, {dim3(ceil_div(counters.shape[0], kThreads)), kThreads},
                         Counters{static_cast<std::uint32_t*>(counters.data), counters.shape[0],
                                  static_cast<std::uint32_t>(amount)});
}

}  // namespace halfbyte::cuda
