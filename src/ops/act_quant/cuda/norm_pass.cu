// An `AdaptiveNorm` on its own, for the quantizing passes that cannot apply one. A warp takes a row, and
// reads it three times, the last two from the caches.
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "ops/act_quant/cuda/adaptive_norm.cuh"

namespace halfbyte::cuda::act_quant {
namespace {

constexpr int kWarps = 4;
constexpr int kBatch = 4;  ///< The vectors that a thread has on their way.

/// Calls `function(column, values)` for the lane's part of a row.
template <class T, class Function>
__device__ void for_each_vector(const Matrix& x, int row, Function function) {
#pragma unroll 1
  for (int first = 8 * lane_index(); first < x.width; first += 8 * kWarpThreads * kBatch) {
    const auto cell = [&](int i) { return Cell{row, first + 8 * kWarpThreads * i}; };
    uint4 words[kBatch];
    load_all(x, words, cell);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (cell(i).column < x.width) function(cell(i).column, unpack<T>(words[i]));
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kWarps* kWarpThreads)
    norm_pass_kernel(const __grid_constant__ NormPass pass) {
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();
  const Matrix& x = pass.x;
  const int row = pass.rows - 1 - (blockIdx.x * kWarps + warp_index());
  if (row < 0) return;

  float sum = 0;
  for_each_vector<T>(x, row, [&](int, const Eight& v) {
#pragma unroll
    for (int i = 0; i < 8; ++i) sum += v[i];
  });
  const float mean = warp_sum(sum) / x.width;
  float squares = 0;
  for_each_vector<T>(x, row, [&](int column, const Eight& v) {
#pragma unroll
    for (int i = 0; i < 8; ++i) squares += column + i < x.width ? (v[i] - mean) * (v[i] - mean) : 0;
  });
  const float factor = rsqrtf(warp_sum(squares) / x.width + pass.norm.epsilon);

  const int item = row / pass.norm.item_rows;
  auto* out = reinterpret_cast<uint4*>(static_cast<T*>(pass.out.data) + row * pass.out.stride);
  for_each_vector<T>(x, row, [&](int column, const Eight& v) {
    out[column / 8] = modulated<T>(v, mean, factor, load_one<uint4>(pass.norm.scale, item, column),
                                   load_one<uint4>(pass.norm.shift, item, column));
  });
}

}  // namespace

void run(const Queue& queue, const NormPass& pass, DType dtype) {
  const Grid grid{dim3(ceil_div(pass.rows, kWarps)), kWarps * kWarpThreads};
  with_type(dtype, [&]<class T>() { launch<norm_pass_kernel<T>>(queue, grid, pass); });
}

}  // namespace halfbyte::cuda::act_quant
