// Four neighbouring elements of a tensor whose float type is known only at run time. These kernels wait for
// memory, not for arithmetic, so a uniform branch costs less than a copy of the kernel for each mix of types.
// Fetching and converting are separate steps, so that several fetches can be in flight.
#pragma once

#include <numbers>

#include "device/cuda/numeric.cuh"
#include "device/cuda/ptx/approximate.cuh"
#include "halfbyte/tensor.h"

namespace halfbyte::cuda {

struct Vec4 {
  float at[4];
};

__device__ inline Vec4 as_vec4(float4 values) { return {{values.x, values.y, values.z, values.w}}; }
__device__ inline float4 as_float4(const Vec4& q) { return make_float4(q.at[0], q.at[1], q.at[2], q.at[3]); }

/// Of a 16-bit type, only `bits.x` and `bits.y` count.
__device__ inline Vec4 to_vec4(uint4 bits, DType dtype) {
  if (dtype == DType::float32) return bit_cast<Vec4>(bits);
  const bool is_half = dtype == DType::float16;
  const float2 low = is_half ? unpack_pair<half>(bits.x) : unpack_pair<nv_bfloat16>(bits.x);
  const float2 high = is_half ? unpack_pair<half>(bits.y) : unpack_pair<nv_bfloat16>(bits.y);
  return {{low.x, low.y, high.x, high.y}};
}

__device__ inline uint4 to_bits(const Vec4& q, DType dtype) {
  if (dtype == DType::float32) return bit_cast<uint4>(q);
  if (dtype == DType::float16) {
    return make_uint4(pack_pair<half>(q.at[0], q.at[1]), pack_pair<half>(q.at[2], q.at[3]), 0, 0);
  }
  return make_uint4(pack_pair<nv_bfloat16>(q.at[0], q.at[1]), pack_pair<nv_bfloat16>(q.at[2], q.at[3]), 0, 0);
}

/// A float matrix, a vector as its row 0, or nothing.
struct FloatRows {
  FloatRows() = default;
  explicit FloatRows(const TensorView& tensor)
      : data(tensor ? static_cast<std::byte*>(tensor.data) : nullptr),
        stride(tensor.rank > 1 && tensor.shape[0] > 1 ? tensor.strides[0] : 0),
        dtype(tensor.dtype),
        width(tensor ? static_cast<int>(tensor.shape[tensor.rank - 1]) : 0) {}

  /// Whether all rows start and end on a multiple of so many elements.
  bool in_units_of(int elements) const {
    return reinterpret_cast<std::uintptr_t>(data) % (elements * size_of(dtype)) == 0 &&
           stride % elements == 0 && width % elements == 0;
  }

  __device__ explicit operator bool() const { return data != nullptr; }
  __device__ bool wide() const { return dtype == DType::float32; }

  __device__ std::byte* address(std::int64_t row, std::int64_t column) const {
    return data + (row * stride + column) * (wide() ? 4 : 2);
  }

  /// For a 16-bit type.
  template <class Vector>
  __device__ Vector* vector(std::int64_t row, int column) const {
    return reinterpret_cast<Vector*>(reinterpret_cast<std::uint16_t*>(data) + row * stride + column);
  }

  /// `kWhole` promises `in_units_of(4)`. Without it, elements past the width are 0 and are not written.
  template <bool kWhole>
  __device__ uint4 fetch(std::int64_t row, int column) const {
    const std::byte* from = address(row, column);
    if constexpr (kWhole) {
      if (wide()) return *reinterpret_cast<const uint4*>(from);
      const uint2 bits = *reinterpret_cast<const uint2*>(from);
      return make_uint4(bits.x, bits.y, 0, 0);
    } else {
      std::uint32_t parts[4] = {};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (column + i >= width) break;
        parts[i] = wide() ? reinterpret_cast<const std::uint32_t*>(from)[i]
                          : reinterpret_cast<const std::uint16_t*>(from)[i];
      }
      return wide() ? bit_cast<uint4>(parts)
                    : make_uint4(parts[0] | parts[1] << 16, parts[2] | parts[3] << 16, 0, 0);
    }
  }

  template <bool kWhole>
  __device__ Vec4 load(std::int64_t row, int column) const {
    return to_vec4(fetch<kWhole>(row, column), dtype);
  }

  template <bool kWhole>
  __device__ void store(std::int64_t row, int column, const Vec4& values) const {
    std::byte* to = address(row, column);
    const uint4 bits = to_bits(values, dtype);
    if constexpr (kWhole) {
      if (wide()) {
        *reinterpret_cast<uint4*>(to) = bits;
      } else {
        *reinterpret_cast<uint2*>(to) = make_uint2(bits.x, bits.y);
      }
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (column + i >= width) break;
        if (wide()) {
          reinterpret_cast<float*>(to)[i] = values.at[i];
        } else {
          reinterpret_cast<std::uint16_t*>(to)[i] = (i < 2 ? bits.x : bits.y) >> (i % 2 * 16);
        }
      }
    }
  }

  std::byte* data = nullptr;
  std::int64_t stride = 0;
  DType dtype = DType::float32;
  int width = 0;
};

__device__ inline float sigmoid(float x) { return ptx::rcp(1 + ptx::ex2(x * -std::numbers::log2e_v<float>)); }

}  // namespace halfbyte::cuda
