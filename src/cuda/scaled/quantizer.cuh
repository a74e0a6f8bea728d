// The steps of an `ActivationQuantizer`, rounded exactly as halfbyte/activation_codes.h says.
#pragma once

#include <cfloat>

#include "core/minifloats.h"
#include "cuda/scaled/values.cuh"

namespace halfbyte::cuda::scaled {

/// Divides many values by one in three instructions each: a rounded reciprocal and one correction give the
/// rounded quotient.
struct Divisor {
  float value = 0;
  float reciprocal = 0;

  Divisor() = default;
  __device__ explicit Divisor(float value) : value(value) { reciprocal = __frcp_rn(value); }

  __device__ float divide(float dividend) const {
    const float estimate = __fmul_rn(dividend, reciprocal);
    return fmaf(fmaf(-estimate, value, dividend), reciprocal, estimate);
  }
};

__device__ inline void clear_past(int width, int column, Eight& v) {
  if (column + 8 > width) v.update([&](float value, int i) { return column + i < width ? value : 0; });
}

/// Turns v into u, for the same eight columns of several rows.
template <int kRows>
__device__ void shift_and_smooth(const Quantizer& quantizer, int column, Eight (&rows)[kRows]) {
#pragma unroll
  for (Eight& v : rows) {
    v.update([&](float value, int) { return __fadd_rn(value, quantizer.shift); });
    round_to(quantizer.dtype, v);
  }
  if (quantizer.smooth.data != nullptr) {
    const Eight smooth = load_one<Eight>(quantizer.smooth, 0, column);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const Divisor divisor(smooth[i]);
#pragma unroll
      for (Eight& v : rows) v[i] = divisor.divide(v[i]);
    }
#pragma unroll
    for (Eight& v : rows) round_to(quantizer.dtype, v);
  }
#pragma unroll
  for (Eight& v : rows) clear_past(quantizer.out.width, column, v);
}

/// Magnitudes are compared as bits, which keeps a NaN where fmaxf would drop it.
__device__ inline std::uint32_t largest_magnitude(const Eight& v) {
  std::uint32_t largest = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) largest = max(largest, __float_as_uint(v[i]) & 0x7FFFFFFFU);
  return largest;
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
      divisor_.reciprocal = rounded <= FLT_MAX ? rounded : factor;
    }
  }

  __device__ float scale() const { return scale_; }

  __device__ void divide(const Quantizer& quantizer, CodeType type, Eight& u) const {
    if (type == CodeType::e4m3 || quantizer.by_reciprocal) {
      u.update([&](float value, int) { return __fmul_rn(value, divisor_.reciprocal); });
      if (type != CodeType::e4m3) round_to(quantizer.dtype, u);
    } else {
      u.update([&](float value, int) { return divisor_.divide(value); });
    }
  }

 private:
  float scale_ = 0;
  Divisor divisor_;
};

/// The low bits of the result hold the clamped value, rounded to even, in two's complement.
__device__ inline std::uint32_t integer_code(float value, float lowest, float highest) {
  return __float_as_uint(__fadd_rn(fminf(fmaxf(value, lowest), highest), 0x1.8p23F));
}

__device__ inline std::uint32_t encode_nibbles(CodeType type, const Eight& v) {
  std::uint32_t word = 0;
  if (type == CodeType::e2m1) {
#pragma unroll
    for (int i = 0; i < 8; ++i) word |= std::uint32_t{to_e2m1(v[i])} << 4 * i;
  } else {
    const float lowest = type == CodeType::int4 ? -8 : 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) word |= (integer_code(v[i], lowest, lowest + 15) & 15) << 4 * i;
  }
  return word;
}

}  // namespace halfbyte::cuda::scaled
