// Brings one token's activations into the tiles' column order, applying the norm on the way.
//
// Reordering scatters rather than gathers: the reads of x and of the order are then coalesced and
// independent, and the scattered accesses go to shared memory.
#pragma once

#include "cuda/common/numeric.cuh"
#include "cuda/linear/kernels.h"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/cp_async.cuh"

namespace halfbyte::cuda {

/// The first `kThreads` threads of a block work together. They take vectors of 8 inputs in turn.
template <class T, int kThreads>
class InputStager {
 public:
  __device__ explicit InputStager(const Input& input)
      : input_(input), vectors_(ceil_div(input.features, 8)) {}

  static __device__ void synchronize() { ptx::bar_sync<1, kThreads>(); }

  /// Asks L2 for the layer's own constants, which does not have to wait for the previous kernel. The blocks
  /// of the grid share the work.
  __device__ void prefetch() const {
    for (int i = (blockIdx.x * kThreads + threadIdx.x) * 16; i < input_.features;
         i += gridDim.x * kThreads * 16) {
      if (input_.norm_weight != nullptr) ptx::prefetch_l2(input_.norm_weight + i);
      if (input_.input_columns != nullptr) ptx::prefetch_l2(input_.input_columns + i);
    }
  }

  /// Zeroes the columns of `row` that `stage` will not write. Synchronize between the two.
  __device__ void clear_padding(T* row, int columns) const {
    if (columns == input_.features) return;
    const int first = input_.input_columns != nullptr ? 0 : vectors_;
    for (int i = first + threadIdx.x; i < columns / 8; i += kThreads) reinterpret_cast<uint4*>(row)[i] = {};
  }

  __device__ void stage(int token, T* row) const {
    const T* x = static_cast<const T*>(input_.x) + token * input_.stride;
    const bool normed = input_.norm_weight != nullptr;
    const bool ordered = input_.input_columns != nullptr;

    // A row that one batch covers stays in registers between the two passes of a norm.
    Vector batch[kBatch];
    const bool one_batch = vectors_ <= kBatch * kThreads;
    if (one_batch) load_batch(batch, x, threadIdx.x, true);
    float factor = 1;
    if (normed) {
      float squares = 0;
      for (int first = threadIdx.x; first < vectors_; first += kBatch * kThreads) {
        if (!one_batch) load_batch(batch, x, first, false);
#pragma unroll
        for (const Vector& vector : batch) squares += sum_of_squares(vector);
      }
      factor = rsqrtf(block_sum(squares) / static_cast<float>(input_.features) + input_.norm_epsilon);
    }

    for (int first = threadIdx.x; first < vectors_; first += kBatch * kThreads) {
      if (!one_batch) load_batch(batch, x, first, true);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int index = first + i * kThreads;
        if (index >= vectors_) break;
        if (normed) normalize(batch[i], factor);
        if (ordered) {
          scatter(batch[i], input_.features - index * 8, row);
        } else {
          reinterpret_cast<uint4*>(row)[index] = bit_cast<uint4>(batch[i].pairs);
        }
      }
    }
  }

 private:
  /// Vectors whose loads are in flight together.
  static constexpr int kBatch = 2;

  struct Vector {
    std::uint32_t pairs[4];
    float weights[8];
    std::int32_t columns[8];
  };

  /// Eight values, as zeros beyond the last input.
  template <class Value>
  __device__ void load_eight(Value (&to)[8], const Value* row, int index, bool aligned) const {
    const int remaining = input_.features - index * 8;
    if (aligned && remaining >= 8) {
      uint4 vectors[sizeof(Value) / 2];
#pragma unroll
      for (int i = 0; i < sizeof(Value) / 2; ++i)
        vectors[i] = reinterpret_cast<const uint4*>(row + index * 8)[i];
      memcpy(to, vectors, sizeof vectors);
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) to[i] = i < remaining ? row[index * 8 + i] : Value{};
    }
  }

  __device__ void load_batch(Vector (&batch)[kBatch], const T* x, int first, bool with_constants) const {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int index = first + i * kThreads;
      std::uint16_t values[8] = {};
      if (index < vectors_) {
        if (with_constants && input_.norm_weight != nullptr) {
          load_eight(batch[i].weights, input_.norm_weight, index,
                     reinterpret_cast<std::uintptr_t>(input_.norm_weight) % 16 == 0);
        }
        if (with_constants && input_.input_columns != nullptr)
          load_eight(batch[i].columns, input_.input_columns, index, true);
        load_eight(values, reinterpret_cast<const std::uint16_t*>(x), index, input_.aligned);
      }
      memcpy(batch[i].pairs, values, sizeof values);
    }
  }

  static __device__ float sum_of_squares(const Vector& vector) {
    float sum = 0;
#pragma unroll
    for (const std::uint32_t pair : vector.pairs) {
      const float2 values = unpack_pair<T>(pair);
      sum = fmaf(values.x, values.x, fmaf(values.y, values.y, sum));
    }
    return sum;
  }

  static __device__ void normalize(Vector& vector, float factor) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 values = unpack_pair<T>(vector.pairs[i]);
      vector.pairs[i] = pack_pair<T>(values.x * factor * vector.weights[2 * i],
                                     values.y * factor * vector.weights[2 * i + 1]);
    }
  }

  static __device__ void scatter(const Vector& vector, int remaining, T* row) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (i < remaining)
        reinterpret_cast<std::uint16_t*>(row)[vector.columns[i]] = vector.pairs[i / 2] >> i % 2 * 16;
    }
  }

  static __device__ float block_sum(float value) {
    __shared__ float warp_sums[kThreads / kWarpThreads];
    value = warp_sum(value);
    if (lane_index() == 0) warp_sums[threadIdx.x / kWarpThreads] = value;
    synchronize();
    float sum = 0;
#pragma unroll
    for (const float part : warp_sums) sum += part;
    synchronize();
    return sum;
  }

  const Input& input_;
  int vectors_;
};

}  // namespace halfbyte::cuda
