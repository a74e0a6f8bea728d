#include "cuda/ptx/griddepcontrol.cuh"
#include "cuda/rwkv/kernels.h"
#include "cuda/rwkv/quads.cuh"

namespace halfbyte::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kBatch = 4;
constexpr int kBlockColumns = 4 * kThreads * kBatch;

/// out = x + y, or without y, max(x, 0)^2.
struct Arguments {
  FloatRows x;
  FloatRows y;
  FloatRows out;
};

template <bool kWhole>
__global__ void __launch_bounds__(kThreads) elementwise_kernel(const __grid_constant__ Arguments a) {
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
    Quad values = to_quad(bits[b], a.x.dtype);
    const Quad other = a.y ? a.y.load<kWhole>(blockIdx.x, column) : Quad{};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float x = values.at[i];
      values.at[i] = a.y ? x + other.at[i] : x <= 0 ? 0 : x * x;
    }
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

void launch_elementwise(const TensorView& x, const TensorView& y, const TensorView& out, Stream stream) {
  const Arguments a{FloatRows(x), FloatRows(y), FloatRows(out)};
  const Grid grid{dim3(x.shape[0], ceil_div(a.x.width, kBlockColumns)), kThreads};
  if (a.x.in_units_of(4) && a.y.in_units_of(4) && a.out.in_units_of(4)) {
    return launch<elementwise_kernel<true>>({x.device, stream}, grid, a);
  }
  launch<elementwise_kernel<false>>({x.device, stream}, grid, a);
}

}  // namespace

void square_positive(const TensorView& x, Stream stream) { launch_elementwise(x, {}, x, stream); }

void add(const TensorView& x, const TensorView& y, const TensorView& out, Stream stream) {
  launch_elementwise(x, y, out, stream);
}

void advance(const TensorView& counters, std::int32_t amount, Stream stream) {
  launch<advance_kernel>({counters.device, stream}, {dim3(ceil_div(counters.shape[0], kThreads)), kThreads},
                         Counters{static_cast<std::uint32_t*>(counters.data), counters.shape[0],
                                  static_cast<std::uint32_t>(amount)});
}

}  // namespace halfbyte::cuda
