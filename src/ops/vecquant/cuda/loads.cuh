// Reading codes, and numbers whose type is known only at run time. Each function decides first and then
// issues all of its loads, so that they are in flight together.
#pragma once

#include "device/cuda/numeric.cuh"
#include "ops/vecquant/cuda/tiling.h"
#include "ops/vecquant/vecquant.h"

namespace halfbyte::cuda {

template <class T, int kCount, class Index>
__device__ void gather_as(const void* data, Index index, float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = static_cast<float>(static_cast<const T*>(data)[index(i)]);
}

/// values[i] = data[index(i)], of any float type.
template <int kCount, class Index>
__device__ void gather(const void* data, DType dtype, Index index, float (&values)[kCount]) {
  if (dtype == DType::float32) {
    gather_as<float>(data, index, values);
  } else if (dtype == DType::float16) {
    gather_as<half>(data, index, values);
  } else {
    gather_as<nv_bfloat16>(data, index, values);
  }
}

/// The scales and zeros at places `place(i)` of one row of their tables.
template <int kCount>
struct Parameters {
  float scales[kCount];
  float zeros[kCount];

  template <class Place>
  __device__ void load(const VecquantCall& call, std::int64_t row, Place place) {
    const auto scale_index = [&](int i) { return row * call.scales.pitch + place(i); };
    const auto zero_index = [&](int i) { return row * call.zeros.pitch + place(i); };
    gather(call.scales.data, call.scales.dtype, scale_index, scales);
    if (call.zeros.field_bits != 0) {
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        zeros[i] = field_at(call.zeros.data, call.zeros.field_bits, zero_index(i));
    } else if (call.zeros.dtype == DType::int32) {
      gather_as<std::int32_t>(call.zeros.data, zero_index, zeros);
    } else {
      gather(call.zeros.data, call.zeros.dtype, zero_index, zeros);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) zeros[i] += call.zero_offset;
  }

  __device__ void set_neutral() {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scales[i] = 1;
      zeros[i] = 0;
    }
  }
};

/// A thread's columns of one stored row.
template <int kBits, int kRowDepth>
struct CodeSpan {
  static constexpr int kDepth = kRowDepth;
  static constexpr int kBytes = VecquantTiling::kThreadColumns * kDepth * kBits / 8;
  static constexpr int kAlignment = kBytes < 16 ? kBytes : 16;

  struct alignas(kAlignment) Words {
    std::uint32_t at[kBytes / 4];
  };
  Words words;

  __device__ void load_aligned(const std::uint8_t* from) { words = *reinterpret_cast<const Words*>(from); }

  /// Reads no more than `bytes`, an element at a time.
  __device__ void load_ragged(const std::uint8_t* from, int bytes) {
    using Element = std::conditional_t<kDepth * kBits == 32, std::uint32_t, std::uint8_t>;
    words = {};
#pragma unroll
    for (int byte = 0; byte < kBytes; byte += sizeof(Element)) {
      const std::uint32_t element = byte < bytes ? *reinterpret_cast<const Element*>(from + byte) : 0;
      words.at[byte / 4] |= element << (byte % 4 * 8);
    }
  }

  /// Under the exponent of 2^23 a code is a float already, which spares the slow conversion unit.
  __device__ float code(int column, int depth) const {
    constexpr std::uint32_t kTwoTo23 = 0x4B000000;
    const int bit = (column * kDepth + depth) * kBits;
    const std::uint32_t word = words.at[bit / 32];
    const std::uint32_t bytes = kBits == 8 ? word : word >> (bit % 8) & 0x0F0F0F0F;
    return __uint_as_float(__byte_perm(bytes, kTwoTo23, 0x7440 + bit % 32 / 8)) - 0x1p23F;
  }
};

}  // namespace halfbyte::cuda
