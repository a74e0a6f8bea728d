// What the three kernels of the state update share: their arguments, and the recurrence on a thread's part of
// a head's state. They all do the same arithmetic in the same order, and so give the same bits.
#pragma once

#include "device/cuda/ptx/cp_async.cuh"
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "ops/recurrence/cuda/head_token.cuh"

namespace halfbyte::cuda {

inline constexpr int kStateThreads = 128;
inline constexpr int kWholeHeadRows = 4;  ///< For each of them, in a block that has all rows.
inline constexpr int kChunkTokens = kStateThreads / kTokenLanes;

struct StateUpdate {
  explicit StateUpdate(const rwkv::StateUpdateCall& call)
      : inputs{FloatRows(call.receptance), FloatRows(call.decay), FloatRows(call.key),
               FloatRows(call.value),      FloatRows(call.rate),  FloatRows(call.gate)},
        parameters{floats(call.w0),  floats(call.a0),          floats(call.k_k),      floats(call.k_a),
                   floats(call.r_k), floats(call.norm_weight), floats(call.norm_bias)},
        out(call.out),
        state(call.state),
        slots(call.state.shape[0]),
        initial_state(floats(call.initial_state)),
        sequences(call.batch, call.out.shape[0]),
        epsilon(call.epsilon),
        heads(static_cast<int>(call.state.shape[1])),
        rows(static_cast<int>(call.out.shape[0])) {}

  static const float* floats(const TensorView& tensor) { return static_cast<const float*>(tensor.data); }

  /// With any alignment.
  __device__ Octet parameter(int which, int column) const {
    Octet values;
#pragma unroll
    for (int i = 0; i < 8; ++i) values.at[i] = parameters[which][column + i];
    return values;
  }

  /// A decode step finds them in no cache.
  __device__ void prefetch_parameters(int head) const {
    if (threadIdx.x >= 2 * kHeadParameters) return;
    ptx::prefetch_l2(parameters[threadIdx.x / 2] + (2 * head + threadIdx.x % 2) * (rwkv::kHeadSize / 2));
  }

  FloatRows inputs[kHeadInputs];
  const float* parameters[kHeadParameters];
  FloatRows out;
  FloatRows state;  ///< A slot is a row.
  std::int64_t slots;
  const float* initial_state;
  rwkv::Sequences sequences;
  float epsilon;
  int heads;
  int rows;
};

/// A thread's part of the state: `kRows` rows, and the four columns from 4c and from 32 + 4c, with c = lane
/// / 4. Neighbouring lanes thus read the same vectors, which halves the passes through shared memory.
template <int kRows>
class StateRows {
 public:
  __device__ StateRows(int first_block_row, int head)
      : row_(first_block_row + (threadIdx.x / kWarpThreads * 4 + threadIdx.x % 4) * kRows),
        column_(lane_index() / 4 * 4),
        offset_(head * rwkv::kHeadStateSize + row_ * rwkv::kHeadSize + column_) {}

  __device__ int first_row() const { return row_; }

  __device__ void prefetch(const FloatRows& state, std::int64_t slot) const {
#pragma unroll
    for (int i = 0; i < 2 * kRows; ++i) ptx::prefetch_l2(state.address(slot, offset_ + i * kGap));
  }

  __device__ void load(const FloatRows& state, std::int64_t slot) {
    uint4 bits[2 * kRows];
#pragma unroll
    for (int i = 0; i < 2 * kRows; ++i) bits[i] = state.fetch<true>(slot, offset_ + i * kGap);
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      s_[i] = join(to_vec4(bits[2 * i], state.dtype), to_vec4(bits[2 * i + 1], state.dtype));
  }

  __device__ void start_from(const float* initial) {
#pragma unroll
    for (int i = 0; i < 8 * kRows; ++i) {
      s_[i / 8].at[i % 8] = initial == nullptr ? 0 : initial[offset_ + i / 4 * kGap + i % 4];
    }
  }

  __device__ void store(const FloatRows& state, std::int64_t slot) const {
#pragma unroll
    for (int i = 0; i < 2 * kRows; ++i)
      state.store<true>(slot, offset_ + i * kGap, half_of(s_[i / 2], i % 2));
  }

  /// All that a step reads, so that it can be fetched during the step before.
  struct Operands {
    Octet r, w, k, n, minus_na;
    float v[kRows];
  };

  __device__ Operands read(const HeadToken& token) const {
    const auto part = [&](const float* vector) { return load_octet(vector + column_, kGap); };
    Operands operands{part(token.r), part(token.w), part(token.k), part(token.n), part(token.minus_na)};
#pragma unroll
    for (int i = 0; i < kRows; ++i) operands.v[i] = token.v[row_ + i];
    return operands;
  }

  /// Leaves the thread's part of S r in `y`.
  __device__ void step(const Operands& o, float (&y)[kRows]) {
    float sums[kRows];
    multiply(o.n, sums);
    add_across_columns(sums);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        s_[i].at[j] = fmaf(sums[i], o.minus_na.at[j], fmaf(s_[i].at[j], o.w.at[j], o.v[i] * o.k.at[j]));
      }
    }
    multiply(o.r, y);
  }

  /// Writes S r to `y`, which has a place for each row of the head.
  __device__ void step(const HeadToken& token, float* y) {
    float sums[kRows];
    step(read(token), sums);
    add_across_columns(sums);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (column_ == 0) y[row_ + i] = sums[i];
    }
  }

 private:
  static constexpr int kGap = rwkv::kHeadSize / 2;

  __device__ void multiply(const Octet& vector, float (&sums)[kRows]) const {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      sums[i] = s_[i].at[0] * vector.at[0];
#pragma unroll
      for (int j = 1; j < 8; ++j) sums[i] = fmaf(s_[i].at[j], vector.at[j], sums[i]);
    }
  }

  static __device__ void add_across_columns(float (&sums)[kRows]) {
#pragma unroll
    for (int distance = 4; distance < kWarpThreads; distance *= 2) {
#pragma unroll
      for (float& sum : sums) sum += __shfl_xor_sync(kAllLanes, sum, distance);
    }
  }

  Octet s_[kRows];
  int row_;
  int column_;
  int offset_;
};

}  // namespace halfbyte::cuda
