// Brings one token's activations into the tiles' column order, applying the norm on the way.
//
// Reordering scatters rather than gathers: the reads of x and of the order are then coalesced and
// independent, and the scattered accesses go to shared memory.
#pragma once

#include "device/cuda/numeric.cuh"
#include "device/cuda/ptx/barrier.cuh"
#include "device/cuda/ptx/cp_async.cuh"
#include "ops/gemm/cuda/weight_only/kernels.h"

namespace halfbyte::cuda {

/// The first threads of a block, which work together. They take vectors of 8 inputs in turn.
inline constexpr int kStagingThreads = 256;

__device__ inline void synchronize_staging() { ptx::bar_sync<1, kStagingThreads>(); }

/// Zeroes the columns of `row` that staging will not write. Synchronize between the two.
__device__ inline void clear_padding(const Input& input, void* row, int columns) {
  if (columns == input.features) return;
  const int first = input.order.low != nullptr ? 0 : ceil_div(input.features, 8);
  for (int i = first + threadIdx.x; i < columns / 8; i += kStagingThreads) static_cast<uint4*>(row)[i] = {};
}

/// `kBatch` vectors are in flight together, as many as the caller has registers for.
template <class T, bool kNormed, int kBatch>
class InputStager {
 public:
  /// Fetches the layer's own constants, so it belongs before the wait for the previous kernel. If one batch
  /// covers a row they stay in registers, and staging costs a single round trip to L2.
  __device__ explicit InputStager(const Input& input) : input_(input), vectors_(ceil_div(input.features, 8)) {
    if (one_batch()) {
      load_constants(threadIdx.x);
      return;
    }
    for (int i = (blockIdx.x * kStagingThreads + threadIdx.x) * 16; i < input.features;
         i += gridDim.x * kStagingThreads * 16) {
      if (kNormed) ptx::prefetch_l2(input.norm_weight + i);
      if (ordered()) ptx::prefetch_l2(input.order.low + i);
    }
  }

  __device__ void stage(int token, T* row) {
    const auto* x = static_cast<const std::uint16_t*>(input_.x) + token * input_.stride;
    float factor = 1;
    if constexpr (kNormed) {
      float squares = 0;
      for (int first = threadIdx.x; first < vectors_; first += kBatch * kStagingThreads) {
        load_values(x, first);
        for_each_vector(first, [&](Vector& vector, int) { squares += sum_of_squares(vector); });
      }
      factor = rsqrtf(block_sum(squares) / static_cast<float>(input_.features) + input_.norm_epsilon);
    }

    for (int first = threadIdx.x; first < vectors_; first += kBatch * kStagingThreads) {
      if (!one_batch()) load_constants(first);
      if (!one_batch() || !kNormed) load_values(x, first);
      for_each_vector(first, [&](Vector& vector, int index) {
        if constexpr (kNormed) normalize(vector, factor);
        if (ordered()) {
          scatter(vector, index, reinterpret_cast<std::uint16_t*>(row));
        } else {
          reinterpret_cast<uint4*>(row)[index] = bit_cast<uint4>(vector.values);
        }
      });
    }
  }

 private:
  /// Values and columns are pairs of 16 bits.
  struct Vector {
    std::uint32_t values[4];
    std::uint32_t columns[4];
    float weights[8];
  };

  __device__ bool one_batch() const { return vectors_ <= kBatch * kStagingThreads; }
  __device__ bool ordered() const { return input_.order.low != nullptr; }

  template <class Function>
  __device__ void for_each_vector(int first, Function function) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kStagingThreads < vectors_) function(batch_[i], first + i * kStagingThreads);
    }
  }

  /// Eight values, as zeros beyond the last input.
  template <class Value>
  __device__ void load_eight(void* to, const Value* row, int index, bool aligned) const {
    const int remaining = input_.features - index * 8;
    if (aligned && remaining >= 8) {
      uint4 vectors[sizeof(Value) / 2];
#pragma unroll
      for (int i = 0; i < sizeof(Value) / 2; ++i)
        vectors[i] = reinterpret_cast<const uint4*>(row + index * 8)[i];
      memcpy(to, vectors, sizeof vectors);
    } else {
      Value values[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = i < remaining ? row[index * 8 + i] : Value{};
      memcpy(to, values, sizeof values);
    }
  }

  __device__ void load_values(const std::uint16_t* x, int first) {
    for_each_vector(first,
                    [&](Vector& vector, int index) { load_eight(vector.values, x, index, input_.aligned); });
  }

  __device__ void load_constants(int first) {
    for_each_vector(first, [&](Vector& vector, int index) {
      if constexpr (kNormed) {
        load_eight(vector.weights, input_.norm_weight, index,
                   reinterpret_cast<std::uintptr_t>(input_.norm_weight) % 16 == 0);
      }
      if (!ordered()) return;
      const uint4 columns = reinterpret_cast<const uint4*>(input_.order.low)[index];
      memcpy(vector.columns, &columns, sizeof columns);
    });
  }

  static __device__ float sum_of_squares(const Vector& vector) {
    float sum = 0;
#pragma unroll
    for (const std::uint32_t pair : vector.values) {
      const float2 values = unpack_pair<T>(pair);
      sum = fmaf(values.x, values.x, fmaf(values.y, values.y, sum));
    }
    return sum;
  }

  static __device__ void normalize(Vector& vector, float factor) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 values = unpack_pair<T>(vector.values[i]);
      vector.values[i] = pack_pair<T>(values.x * factor * vector.weights[2 * i],
                                      values.y * factor * vector.weights[2 * i + 1]);
    }
  }

  __device__ void scatter(const Vector& vector, int index, std::uint16_t* row) const {
    const auto element = [](const std::uint32_t(&pairs)[4], int i) {
      return static_cast<std::uint16_t>(pairs[i / 2] >> i % 2 * 16);
    };
    const int remaining = input_.features - index * 8;
    if (remaining >= 8 && input_.order.high == nullptr) {
#pragma unroll
      for (int i = 0; i < 8; ++i) row[element(vector.columns, i)] = element(vector.values, i);
      return;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (i < remaining) row[input_.order[index * 8 + i]] = element(vector.values, i);
    }
  }

  static __device__ float block_sum(float value) {
    __shared__ float warp_sums[kStagingThreads / kWarpThreads];
    value = warp_sum(value);
    if (lane_index() == 0) warp_sums[threadIdx.x / kWarpThreads] = value;
    synchronize_staging();
    float sum = 0;
#pragma unroll
    for (const float part : warp_sums) sum += part;
    synchronize_staging();
    return sum;
  }

  const Input& input_;
  int vectors_;
  Vector batch_[kBatch];
};

}  // namespace halfbyte::cuda
