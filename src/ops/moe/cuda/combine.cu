// Adds up each token's rows, in the order of its slots.
#include "device/cuda/float_rows.cuh"
#include "device/cuda/launch.h"
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "ops/moe/kernels.h"

namespace halfbyte::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kBatch = 8;  ///< Rows whose loads are in flight together.

struct Arguments {
  FloatRows sorted;
  FloatRows shared;
  FloatRows residual;
  FloatRows y;
  const std::int32_t* pair_rows;
  const float* pair_weights;
  const float* shared_logits;
  int top_k;
};

template <class T>
__device__ void add(Vec4& sums, float weight, uint2 bits) {
  const Vec4 values = to_vec4(make_uint4(bits.x, bits.y, 0, 0), kDtypeOf<T>);
#pragma unroll
  for (int i = 0; i < 4; ++i) sums.at[i] = fmaf(weight, values.at[i], sums.at[i]);
}

/// The grid is (tokens, runs of columns). The padding of sorted rows is read, but reaches no output.
template <class T, bool kWhole>
__global__ void __launch_bounds__(kThreads, 4) combine_kernel(const __grid_constant__ Arguments arguments) {
  const int token = blockIdx.x;
  const int column = 4 * (blockIdx.y * kThreads + threadIdx.x);
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();
  if (column >= arguments.y.width) return;

  const uint4 residual = arguments.residual ? arguments.residual.fetch<kWhole>(token, column) : uint4{};
  Vec4 sums{};
  for (int first = 0; first < arguments.top_k; first += kBatch) {
    int rows[kBatch];
    float weights[kBatch];
    uint2 bits[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int pair = token * arguments.top_k + min(first + i, arguments.top_k - 1);
      rows[i] = arguments.pair_rows[pair];
      weights[i] = arguments.pair_weights[pair];
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) bits[i] = *arguments.sorted.vector<uint2>(max(rows[i], 0), column);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const bool counts = first + i < arguments.top_k && rows[i] >= 0;
      add<T>(sums, counts ? weights[i] : 0, counts ? bits[i] : uint2{});
    }
  }
  if (arguments.shared) {
    const float gate = arguments.shared_logits != nullptr ? sigmoid(arguments.shared_logits[token]) : 1;
    add<T>(sums, gate, *arguments.shared.vector<uint2>(token, column));
  }
  add<T>(sums, 1, make_uint2(residual.x, residual.y));
  arguments.y.store<kWhole>(token, column, sums);
}

}  // namespace

void combine_experts(const CombineCall& call) {
  const Arguments arguments{FloatRows(call.sorted),
                            FloatRows(call.shared),
                            FloatRows(call.residual),
                            FloatRows(call.y),
                            static_cast<const std::int32_t*>(call.pair_rows.data),
                            static_cast<const float*>(call.pair_weights.data),
                            static_cast<const float*>(call.shared_logits.data),
                            static_cast<int>(call.pair_rows.shape[1])};
  const Queue queue{call.y.device, call.stream};
  const Grid grid{dim3(call.y.shape[0], ceil_div(call.y.shape[1], 4 * kThreads)), kThreads};
  with_type(call.y.dtype, [&]<class T>() {
    if (arguments.y.in_units_of(4) && arguments.residual.in_units_of(4))
      return launch<combine_kernel<T, true>>(queue, grid, arguments);
    launch<combine_kernel<T, false>>(queue, grid, arguments);
  });
}

}  // namespace halfbyte::cuda
