// The steps of an `ActivationQuantizer`, rounded exactly as halfbyte/activation_codes.h says.
#pragma once

#include <array>
#include <cfloat>

#include "core/minifloats.h"
#include "device/cuda/ptx/max.cuh"
#include "ops/act_quant/cuda/values.cuh"

namespace halfbyte::cuda::act_quant {

/// Divides many values by one in two instructions each, with its reciprocal to 48 bits. Only about one
/// quotient in 10^9 is not the rounded one but its neighbour, and a code changes only if that is also a tie.
struct Divisor {
  float high = 0;
  float low = 0;

  Divisor() = default;
  __device__ Divisor(float high, float low) : high(high), low(low) {}
  __device__ explicit Divisor(float value) {
    high = __frcp_rn(value);
    low = __fmul_rn(fmaf(-value, high, 1), high);
  }

  __device__ float divide(float dividend) const { return fmaf(dividend, high, __fmul_rn(dividend, low)); }
};
using EightDivisors = std::array<Divisor, 8>;

__device__ inline void clear_past(int width, int column, Eight& v) {
  if (column + 8 > width) v.update([&](float value, int i) { return column + i < width ? value : 0; });
}

/// Turns v into u. Without `smooth` it only shifts.
__device__ inline void shift_and_smooth(const Quantizer& quantizer, const EightDivisors* smooth, int column,
                                        Eight& v) {
  v.update([&](float value, int) { return __fadd_rn(value, quantizer.shift); });
  round_to(quantizer.dtype, v);
  if (smooth != nullptr) {
    v.update([&](float value, int i) { return (*smooth)[i].divide(value); });
    round_to(quantizer.dtype, v);
  }
  clear_past(quantizer.out.width, column, v);
}

/// As bits, whose order is that of the magnitudes, with NaN above them all.
__device__ inline std::uint32_t largest_magnitude(const Eight& v) {
  float largest = fabsf(v[0]);
#pragma unroll
  for (int i = 1; i < 8; ++i) largest = ptx::max_nan(largest, fabsf(v[i]));
  return __float_as_uint(largest);
}

/// One group's scale, and what takes its values to the range of the codes.
class Step {
 public:
  __device__ Step(const Quantizer& quantizer, CodeType type, std::uint32_t largest_bits) {
    const float largest = __uint_as_float(largest_bits);
    const float levels = type == CodeType::int8 ? quantizer.int8.levels : 7;
    float step = largest * (type == CodeType::int4 ? 1.0F / 7 : 1.0F / 15);
    if (type == CodeType::e2m1) step = fminf(largest * (1 / kLargestE2m1), kLargestE4m3);
    if (type == CodeType::e4m3) step = largest * (1 / kLargestE4m3);
    if (type == CodeType::int8 || quantizer.by_reciprocal) step = __fdiv_rn(largest, levels);
    if (type == CodeType::int8 && quantizer.int8.scale != 0) step = quantizer.int8.scale;
    if (step < FLT_MIN) return;

    scale_ = type == CodeType::e4m3 ? step : round_to(quantizer.dtype, step);
    if (type == CodeType::e2m1) scale_ = largest <= FLT_MAX ? from_e4m3(to_e4m3(step)) : largest;
    divisor_ = Divisor(step);
    if (quantizer.by_reciprocal) {
      const float factor = __fdiv_rn(levels, largest);
      const float rounded = round_to(quantizer.dtype, factor);
      divisor_.high = rounded <= FLT_MAX ? rounded : factor;
    }
  }

  __device__ float scale() const { return scale_; }

  __device__ void divide(const Quantizer& quantizer, CodeType type, Eight& u) const {
    if (type == CodeType::e4m3 || quantizer.by_reciprocal) {
      u.update([&](float value, int) { return __fmul_rn(value, divisor_.high); });
      if (type != CodeType::e4m3) round_to(quantizer.dtype, u);
    } else {
      u.update([&](float value, int) { return divisor_.divide(value); });
    }
  }

 private:
  float scale_ = 0;
  Divisor divisor_;
};

inline constexpr std::uint32_t kIntegerCodeBias = 0x4B400000;

/// The clamped value, rounded to even, plus the bias. So the low bits hold it in two's complement.
__device__ inline std::uint32_t integer_code(float value, float lowest, float highest) {
  return __float_as_uint(__fadd_rn(fminf(fmaxf(value, lowest), highest), __uint_as_float(kIntegerCodeBias)));
}

/// `code(i)` is a biased code from `lowest` up.
template <class Code>
__device__ std::uint32_t join_nibbles(int lowest, Code code) {
  // Counted from the lowest, a code is its own nibble, and sums of nibbles never carry.
  std::uint32_t word = 0;
#pragma unroll
  for (int i = 7; i >= 0; --i) word = 16 * word + code(i);
  return (word - (kIntegerCodeBias + lowest) * 0x11111111U) ^ -lowest * 0x11111111U;
}

__device__ inline std::uint32_t encode_nibbles(CodeType type, const Eight& v) {
  if (type == CodeType::e2m1) {
    std::uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) word |= std::uint32_t{to_e2m1(v[i])} << 4 * i;
    return word;
  }
  const int lowest = type == CodeType::int4 ? -8 : 0;
  return join_nibbles(lowest, [&](int i) { return integer_code(v[i], lowest, lowest + 15); });
}

__device__ inline uint2 encode_e4m3(const Step& step, Eight u) {
  step.divide({}, CodeType::e4m3, u);
  return step.scale() == 0 ? uint2{} : pack_e4m3(u);
}

/// Eight 8-bit codes. `kWhole` promises `out.in_whole_vectors()`.
template <bool kWhole>
__device__ void store_bytes(const Codes& out, std::int64_t row, int column, uint2 bytes) {
  std::uint8_t* to = out.data + row * out.stride + column;
  if (kWhole ? column < out.width
             : reinterpret_cast<std::uintptr_t>(to) % 8 == 0 && column + 8 <= out.width) {
    *reinterpret_cast<uint2*>(to) = bytes;
  } else if (!kWhole) {
#pragma unroll 1
    for (int i = 0; i < min(8, out.width - column); ++i) to[i] = (i < 4 ? bytes.x : bytes.y) >> i % 4 * 8;
  }
}

}  // namespace halfbyte::cuda::act_quant
