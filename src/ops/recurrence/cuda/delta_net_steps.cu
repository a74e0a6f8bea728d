// Gated DeltaNet token by token, which in a decode step takes as long as the states take to read and write.
// Four threads hold one value channel's row of the state, and a thread convolves one input.
#include "device/cuda/launch.h"
#include "device/cuda/ptx/approximate.cuh"
#include "device/cuda/ptx/cp_async.cuh"
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "ops/recurrence/cuda/delta_head.cuh"

namespace halfbyte::cuda {
namespace {

constexpr int kRowThreads = 4;
constexpr int kThreads = kRowThreads * kDeltaSize;
constexpr int kVectors = kDeltaSize / 4 / kRowThreads;

struct alignas(16) Token {
  float inputs[kDeltaInputs];
  float squares[kDeltaInputs / kWarpThreads];  ///< Of each warp's inputs.
  float y[kDeltaSize];
};

/// Takes a thread's part of a row through one token, and returns the row's product with the query.
__device__ float update(Vec4 (&state)[kVectors], const Token& token, float decay, float rate) {
  const auto own = [&](int part, int i) {
    return as_vec4(reinterpret_cast<const float4*>(
        token.inputs + part * kDeltaSize)[i * kRowThreads + threadIdx.x % kRowThreads]);
  };
  const auto factor = [&](int part) {
    const float4 squares = reinterpret_cast<const float4*>(token.squares)[part];
    return DeltaNetArguments::unit_factor((squares.x + squares.y) + (squares.z + squares.w), part == 0);
  };
  const auto total = [](const Vec4& sums) {
    return warp_sum<kRowThreads>((sums.at[0] + sums.at[1]) + (sums.at[2] + sums.at[3]));
  };
  Vec4 sums{};
#pragma unroll
  for (int i = 0; i < 4 * kVectors; ++i)
    sums.at[i % 4] = fmaf(state[i / 4].at[i % 4], own(1, i / 4).at[i % 4], sums.at[i % 4]);
  const float value = token.inputs[2 * kDeltaSize + threadIdx.x / kRowThreads];
  const float change = (value - total(sums) * decay * factor(1)) * rate * factor(1);
  sums = {};
  __syncwarp();  // Makes the compiler read the key again. Keeping it would take as many registers as the
                 // state.
#pragma unroll
  for (int i = 0; i < 4 * kVectors; ++i) {
    float& element = state[i / 4].at[i % 4];
    element = fmaf(change, own(1, i / 4).at[i % 4], element * decay);
    sums.at[i % 4] = fmaf(element, own(0, i / 4).at[i % 4], sums.at[i % 4]);
  }
  return total(sums) * factor(0);
}

/// With more registers a block would not fit beside those of the GEMMs before and after it.
template <class T>
__global__ void __maxnreg__(56) delta_steps_kernel(const __grid_constant__ DeltaNetArguments a) {
  __shared__ Token token;
  ptx::griddepcontrol_launch_dependents();
  const int sequence = a.sequence();
  const int warp = warp_index();
  const bool convolves = warp < kDeltaInputs / kWarpThreads;
  const bool finishes = warp == kThreads / kWarpThreads - 1;
  if (threadIdx.x < 2) ptx::prefetch_l2((threadIdx.x == 0 ? a.decay_logs : a.decay_biases) + a.head());
  const int column = a.column(convolves ? threadIdx.x : 0);
  const Vec4 weights = convolves ? as_vec4(a.taps[column]) : a.fetch_norm_weights();
  if (!a.settled) ptx::griddepcontrol_wait();

  const int begin = a.sequences.first_row(sequence);
  const int end = a.sequences.end_row(sequence);
  float* stored = a.head_state(a.sequences.slot(sequence));
  auto* own_row =
      reinterpret_cast<float4*>(stored + threadIdx.x / kRowThreads * kDeltaSize) + threadIdx.x % kRowThreads;
  float* own_history = stored + kDeltaSize * kDeltaSize + threadIdx.x;
  Vec4 state[kVectors] = {};
  float history[kTaps - 1] = {};
  if (!a.sequences.fresh(sequence)) {
#pragma unroll
    for (int i = 0; i < kTaps - 1 && convolves; ++i) history[i] = own_history[i * kDeltaInputs];
#pragma unroll
    for (int i = 0; i < kVectors; ++i) state[i] = as_vec4(own_row[i * kRowThreads]);
  }
  ptx::griddepcontrol_wait();

#pragma unroll 1
  for (int row = begin; row < end; ++row) {
    const float input = float(*a.x.vector<T>(row, column));
    const uint2 gates = a.fetch_gates(row);
    const float2 decay_and_rate = a.decay_and_rate<T>(row);
    if (convolves) {
      const float convolved = token.inputs[threadIdx.x] =
          a.convolve(as_float4(weights), history[0], history[1], history[2], input);
      const float squares = warp_sum(convolved * convolved);
      if (lane_index() == 0) token.squares[warp] = squares;
      history[0] = history[1];
      history[1] = history[2];
      history[2] = input;
    }
    __syncthreads();
    const float y = update(state, token, ptx::ex2(decay_and_rate.x), decay_and_rate.y);
    if (threadIdx.x % kRowThreads == 0) token.y[threadIdx.x / kRowThreads] = y;
    __syncthreads();
    if (finishes) a.write_outputs<T>(row, token.y, gates, weights);
  }

#pragma unroll
  for (int i = 0; i < kTaps - 1 && convolves; ++i) own_history[i * kDeltaInputs] = history[i];
#pragma unroll
  for (int i = 0; i < kVectors; ++i) own_row[i * kRowThreads] = as_float4(state[i]);
}

}  // namespace

void delta_net_steps(const DeltaNetCall& call) {
  with_type(call.x.dtype, [&]<class T>() {
    launch<delta_steps_kernel<T>>({call.x.device, call.stream},
                                  {dim3(call.stepped * call.sizes.value_heads), kThreads},
                                  DeltaNetArguments(call, 0));
  });
}

}  // namespace halfbyte::cuda
