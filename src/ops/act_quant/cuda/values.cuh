// A thread's neighbouring values of one row: moving them, as vectors where the matrix allows, and rounding
// them.
#pragma once

#include <cuda_fp8.h>

#include "device/cuda/numeric.cuh"
#include "device/cuda/ptx/approximate.cuh"
#include "ops/act_quant/cuda/kernels.h"

namespace halfbyte::cuda::act_quant {

template <int kCount>
struct Values {
  float at[kCount];

  __device__ float& operator[](int i) { return at[i]; }
  __device__ float operator[](int i) const { return at[i]; }

  /// Replaces each with `function(value, index)`.
  template <class Function>
  __device__ void update(Function function) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) at[i] = function(at[i], i);
  }
};
using Eight = Values<8>;

template <class T>
__device__ uint4 pack(const Eight& v) {
  return {pack_pair<T>(v[0], v[1]), pack_pair<T>(v[2], v[3]), pack_pair<T>(v[4], v[5]),
          pack_pair<T>(v[6], v[7])};
}

template <class T>
__device__ Eight unpack(uint4 words) {
  const float2 pairs[] = {unpack_pair<T>(words.x), unpack_pair<T>(words.y), unpack_pair<T>(words.z),
                          unpack_pair<T>(words.w)};
  return bit_cast<Eight>(pairs);
}

__device__ inline uint2 pack_e4m3(const Eight& v) {
  const auto pair = [&](int i) -> std::uint32_t {
    return __nv_cvt_float2_to_fp8x2(make_float2(v[i], v[i + 1]), __NV_SATFINITE, __NV_E4M3);
  };
  return {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
}

__device__ inline void round_to(DType dtype, Eight& v) {
  if (dtype == DType::float16) v = unpack<half>(pack<half>(v));
  if (dtype == DType::bfloat16) v = unpack<nv_bfloat16>(pack<nv_bfloat16>(v));
}

__device__ inline float round_to(DType dtype, float value) {
  if (dtype == DType::float32) return value;
  return dtype == DType::float16 ? float(half(value)) : float(nv_bfloat16(value));
}

/// The values of eight 4-bit codes.
__device__ inline Eight decode_nibbles(CodeType type, std::uint32_t word) {
  Eight v;
  if (type == CodeType::e2m1) {
    // Placed at the foot of a float's exponent, a code is its value times 2^-126.
    v.update([&](float, int i) {
      return __uint_as_float((word >> 4 * i & 7) << 22 | (word >> 4 * i & 8) << 28) * 0x1p126F;
    });
  } else {
    // Under the exponent of 2^23 a byte is a float, without a conversion.
    const bool is_signed = type == CodeType::int4;
    word ^= is_signed ? 0x88888888U : 0;
    const std::uint32_t bytes[] = {word & 0x0F0F0F0FU, word >> 4 & 0x0F0F0F0FU};
    const float bias = is_signed ? 0x1p23F + 8 : 0x1p23F;
    v.update([&](float, int i) {
      return __uint_as_float(__byte_perm(bytes[i % 2], 0x4B000000U, 0x7440 + i / 2)) - bias;
    });
  }
  return v;
}

/// What the tanh form of GELU takes the tanh of.
__device__ inline float gelu_argument(float z) {
  return z * fmaf(z * z, 0.79788456F * 0.044715F, 0.79788456F);
}

__device__ inline float gelu(float z) { return fmaf(0.5F * z, ptx::tanh(gelu_argument(z)), 0.5F * z); }

// Columns past a matrix's width read as zeros, and are not written. `column` is a multiple of the count.

template <class Element, int kCount>
struct alignas(sizeof(Element) * kCount < 16 ? sizeof(Element) * kCount : 16) Vector {
  Element at[kCount];
};

__device__ inline void shift_in(Eight& v, float last) {
  v.update([&](float, int i) { return i < 7 ? v[(i + 1) % 8] : last; });
}

__device__ inline void shift_in(uint4& v, std::uint32_t last) {
  v = {v.x >> 16 | v.y << 16, v.y >> 16 | v.z << 16, v.z >> 16 | v.w << 16, v.w >> 16 | last << 16};
}

struct Cell {
  std::int64_t row;
  int column;
};

/// Fills `out[i]` from `cell(i)`, whose columns do not descend: `Eight` from a float32 matrix, or `uint4`
/// from a 16-bit one. One branch serves them all, so the loads are in flight together.
template <class Out, int kCount, class CellOf>
__device__ void load_all(const Matrix& matrix, Out (&out)[kCount], CellOf cell) {
  constexpr bool kFloats = std::is_same_v<Out, Eight>;
  using Element = std::conditional_t<kFloats, float, std::uint16_t>;
  const auto from = [&](int i) {
    return static_cast<const Element*>(matrix.data) + cell(i).row * matrix.stride + cell(i).column;
  };
  if (matrix.aligned && cell(kCount - 1).column + 8 <= matrix.width) {
    using Whole = std::conditional_t<kFloats, Vector<float, 8>, uint4>;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Whole whole = *reinterpret_cast<const Whole*>(from(i));
      out[i] = bit_cast<Out>(whole);
    }
    return;
  }
  // The rare case stays a loop, so that it takes few registers.
#pragma unroll
  for (Out& eight : out) eight = {};
#pragma unroll 1
  for (int j = 0; j < 8; ++j) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) shift_in(out[i], cell(i).column + j < matrix.width ? from(i)[j] : 0);
  }
}

template <class Out>
__device__ Out load_one(const Matrix& matrix, std::int64_t row, int column) {
  Out out[1];
  load_all(matrix, out, [&](int) { return Cell{row, column}; });
  return out[0];
}

/// From a matrix of either type.
template <class T>
__device__ Eight load(const Matrix& matrix, std::int64_t row, int column) {
  return matrix.float32 ? load_one<Eight>(matrix, row, column)
                        : unpack<T>(load_one<uint4>(matrix, row, column));
}

/// The rows' common case, which costs one instruction.
__device__ inline bool takes_words(const Matrix& matrix, int end_column) {
  return matrix.aligned && !matrix.float32 && end_column <= matrix.width;
}

template <class T, int kCount>
__device__ void store_words(const Matrix& matrix, std::int64_t row, int column, const Values<kCount>& v) {
  Vector<std::uint32_t, kCount / 2> words;
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) words.at[i] = pack_pair<T>(v[2 * i], v[2 * i + 1]);
  *reinterpret_cast<decltype(words)*>(static_cast<T*>(matrix.data) + row * matrix.stride + column) = words;
}

template <class T, int kCount>
__device__ void store(const Matrix& matrix, std::int64_t row, int column, const Values<kCount>& v) {
  if (takes_words(matrix, column + kCount)) return store_words<T>(matrix, row, column, v);
  const std::int64_t first = row * matrix.stride + column;
  if (matrix.aligned && column + kCount <= matrix.width) {
    using Floats = Vector<float, kCount>;
    *reinterpret_cast<Floats*>(static_cast<float*>(matrix.data) + first) = bit_cast<Floats>(v);
    return;
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (column + i < matrix.width && matrix.float32) static_cast<float*>(matrix.data)[first + i] = v[i];
    if (column + i < matrix.width && !matrix.float32) static_cast<T*>(matrix.data)[first + i] = T(v[i]);
  }
}

}  // namespace halfbyte::cuda::act_quant
