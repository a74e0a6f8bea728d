// Squares the active inputs of the channel mix in place, for the dense GEMM. One block takes one row.
//
// The square of a float16 value of 256 or more does not fit that type. A row that has one is divided by a
// power of four, which rounds nothing that matters, and the GEMM multiplies its accumulators by that again.
#include "device/cuda/float_rows.cuh"
#include "device/cuda/launch.h"
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "ops/sparse_ffn/channel_mix.h"

namespace halfbyte::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpThreads;

struct Arguments {
  FloatRows x;
  float* row_scales;
};

/// A thread's values of a run of columns, whose loads are in flight together.
template <class T, bool kWhole>
struct Values {
  static constexpr int kLoads = kWhole ? 16 : 2;
  static constexpr int kColumns = 4 * kThreads * kLoads;

  static __device__ int column(int first, int i) { return first + 4 * (i * kThreads + threadIdx.x); }

  __device__ void load(const FloatRows& x, int first) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int at = column(first, i) < x.width ? column(first, i) : 0;
      if constexpr (kWhole) {
        bits[i] = *x.vector<uint2>(blockIdx.x, at);
      } else {
        const uint4 fetched = x.fetch<false>(blockIdx.x, at);
        bits[i] = make_uint2(fetched.x, fetched.y);
      }
    }
  }

  __device__ float largest(float so_far) const {
#pragma unroll
    for (const uint2 four : bits) {
      const float2 low = unpack_pair<T>(four.x);
      const float2 high = unpack_pair<T>(four.y);
      so_far = fmaxf(so_far, fmaxf(fmaxf(low.x, low.y), fmaxf(high.x, high.y)));
    }
    return so_far;
  }

  __device__ void store_squares(const FloatRows& x, int first, float factor) const {
    const auto square = [&](float value) { return value <= 0 ? 0 : value * value * factor; };
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (column(first, i) >= x.width) break;
      const float2 low = unpack_pair<T>(bits[i].x);
      const float2 high = unpack_pair<T>(bits[i].y);
      const Vec4 squares{{square(low.x), square(low.y), square(high.x), square(high.y)}};
      if constexpr (kWhole) {
        *x.vector<uint2>(blockIdx.x, column(first, i)) = make_uint2(
            pack_pair<T>(squares.at[0], squares.at[1]), pack_pair<T>(squares.at[2], squares.at[3]));
      } else {
        x.store<false>(blockIdx.x, column(first, i), squares);
      }
    }
  }

  uint2 bits[kLoads];
};

template <class T, bool kWhole>
__global__ void __launch_bounds__(kThreads, 4) square_positive_kernel(const __grid_constant__ Arguments a) {
  using Run = Values<T, kWhole>;
  __shared__ float warp_largest[kWarps];
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();

  // The runs are read from the last to the first, which then stays in the registers.
  Run values;
  float largest = 0;
#pragma unroll 1
  for (int first = (a.x.width - 1) / Run::kColumns * Run::kColumns; first >= 0; first -= Run::kColumns) {
    values.load(a.x, first);
    largest = values.largest(largest);
  }
  largest = warp_max(largest);
  const int warp = warp_index();
  if (lane_index() == 0) warp_largest[warp] = largest;
  __syncthreads();
#pragma unroll
  for (const float part : warp_largest) largest = fmaxf(largest, part);

  // Below 2^8 a square fits. An infinity stays one.
  const int exponent = static_cast<int>(__float_as_uint(largest) >> 23) - 127;
  const int halvings = std::is_same_v<T, half> ? min(max(exponent - 7, 0), 8) : 0;
  const float scale = static_cast<float>(1 << 2 * halvings);
  if (threadIdx.x == 0) a.row_scales[blockIdx.x] = scale;
#pragma unroll 1
  for (int first = 0; first < a.x.width; first += Run::kColumns) {
    if (first > 0) values.load(a.x, first);
    values.store_squares(a.x, first, 1 / scale);
  }
}

}  // namespace

void square_positive(const TensorView& x, float* row_scales, Stream stream) {
  const Arguments arguments{FloatRows(x), row_scales};
  const Queue queue{x.device, stream};
  const Grid grid{dim3(x.shape[0]), kThreads};
  with_type(x.dtype, [&]<class T>() {
    if (arguments.x.in_units_of(4)) return launch<square_positive_kernel<T, true>>(queue, grid, arguments);
    launch<square_positive_kernel<T, false>>(queue, grid, arguments);
  });
}

}  // namespace halfbyte::cuda
