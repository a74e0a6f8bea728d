// What both kernels of Gated DeltaNet know of a block's head. Its state is [value channels][key channels],
// and then [the last inputs, oldest first][queries | keys | values].
#pragma once

#include <numbers>

#include "device/cuda/float_rows.cuh"
#include "ops/recurrence/cuda/kernels.h"

namespace halfbyte::cuda {

inline constexpr int kDeltaSize = DeltaNetSizes::kGpuHeadSize;
inline constexpr int kDeltaInputs = 3 * kDeltaSize;
inline constexpr int kTaps = DeltaNetSizes::kTaps;

struct DeltaNetArguments {
  DeltaNetArguments(const DeltaNetCall& call, int first)
      : sizes(call.sizes),
        x(call.x),
        rates(call.rates),
        out(call.out),
        state(call.state),
        taps(static_cast<const float4*>(call.convolution.data)),
        decay_logs(static_cast<const float*>(call.decay_logs.data)),
        decay_biases(static_cast<const float*>(call.decay_biases.data)),
        norm_weight(static_cast<const float*>(call.norm_weight.data)),
        norm_epsilon(call.norm_epsilon),
        sequences(call.batch, call.x.shape[0]),
        first_sequence(first),
        settled(call.settled_state) {}

  // A block has one value head of one sequence.
  __device__ int head() const { return blockIdx.x % sizes.value_heads; }
  __device__ int sequence() const { return first_sequence + blockIdx.x / sizes.value_heads; }
  __device__ float* head_state(std::int64_t slot) const {
    return reinterpret_cast<float*>(state.address(slot, head() * sizes.head_floats()));
  }

  /// In x, of one of the head's `kDeltaInputs`.
  __device__ int column(int input) const {
    return sizes.column(input / kDeltaSize, head()) + input % kDeltaSize;
  }

  /// The base-2 logarithm of a token's decay, and its rate.
  template <class T>
  __device__ float2 decay_and_rate(int row) const {
    const T* own = rates.vector<T>(row, head());
    const float step = float(own[0]) + decay_biases[head()];
    const float softplus = fmaxf(step, 0) + log1pf(__expf(-fabsf(step)));
    return make_float2(-std::numbers::log2e_v<float> * __expf(decay_logs[head()]) * softplus,
                       sigmoid(float(own[sizes.value_heads])));
  }

  /// Takes a sum of squares to the factor that normalizes a query or a key.
  static __device__ float unit_factor(float squares, bool query) {
    return ptx::rsqrt((squares + DeltaNetSizes::kKeyEpsilon) * (query ? kDeltaSize : 1));
  }

  static __device__ float convolve(float4 taps, float oldest, float older, float old, float input) {
    const float sum = fmaf(taps.w, input, fmaf(taps.z, old, fmaf(taps.y, older, taps.x * oldest)));
    return sum * sigmoid(sum);
  }

  // A warp has a token's outputs, four to a lane.
  __device__ uint2 fetch_gates(int row) const {
    return *x.vector<uint2>(row, sizes.column(3, head()) + 4 * lane_index());
  }
  __device__ Vec4 fetch_norm_weights() const {
    return as_vec4(reinterpret_cast<const float4*>(norm_weight)[lane_index()]);
  }

  template <class T>
  __device__ void write_outputs(int row, const float* y, uint2 gate_bits, const Vec4& weights) const {
    Vec4 values = as_vec4(reinterpret_cast<const float4*>(y)[lane_index()]);
    const Vec4 gates = to_vec4(make_uint4(gate_bits.x, gate_bits.y, 0, 0), kDtypeOf<T>);
    float squares = 0;
#pragma unroll
    for (const float value : values.at) squares = fmaf(value, value, squares);
    const float factor = ptx::rsqrt(warp_sum(squares) / kDeltaSize + norm_epsilon);
#pragma unroll
    for (int i = 0; i < 4; ++i) values.at[i] *= factor * weights.at[i] * gates.at[i] * sigmoid(gates.at[i]);
    const uint4 bits = to_bits(values, kDtypeOf<T>);
    *out.vector<uint2>(row, head() * kDeltaSize + 4 * lane_index()) = make_uint2(bits.x, bits.y);
  }

  DeltaNetSizes sizes;
  FloatRows x;
  FloatRows rates;
  FloatRows out;
  FloatRows state;
  const float4* taps;
  const float* decay_logs;
  const float* decay_biases;
  const float* norm_weight;
  float norm_epsilon;
  rwkv::Sequences sequences;
  int first_sequence;
  bool settled;
};

}  // namespace halfbyte::cuda
