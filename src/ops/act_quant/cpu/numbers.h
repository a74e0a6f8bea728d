// Rounding to the narrow float types, and what else the files of this folder share.
#pragma once

#include "device/cpu/vectors.h"

namespace halfbyte::cpu {
namespace {

HALFBYTE_INLINE Floats rounded_to(DType dtype, Floats values) {
  if (dtype == DType::float32) return values;
  if (dtype == DType::float16) return float16_to_floats(floats_to_float16(values));
  const auto bits = Words(values);
  const auto is_nan = Ints(bits & 0x7FFFFFFF) > 0x7F800000;
  return is_nan ? values : Floats((bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000);
}

/// A NaN becomes `low`.
HALFBYTE_INLINE Floats clamped(Floats values, float low, float high) {
  values = larger(broadcast(low), values);
  return values > high ? broadcast(high) : values;
}

template <CodeType kType>
struct Minifloat {
  static constexpr int kMantissaBits = kType == CodeType::e4m3 ? 3 : 1;
  static constexpr float kSmallestNormal = kType == CodeType::e4m3 ? 0x1p-6F : 1;
  static constexpr float kLargest = kType == CodeType::e4m3 ? kLargestE4m3 : kLargestE2m1;

  /// The power of two next to which floats are as far apart as the format's numbers are at `magnitudes`.
  HALFBYTE_INLINE static Floats rounder(Floats magnitudes) {
    return larger(broadcast(kSmallestNormal), Floats(Words(magnitudes) & 0x7F800000)) *
           static_cast<float>(1 << (23 - kMantissaBits));
  }

  /// For values within the format's range.
  HALFBYTE_INLINE static Floats nearest(Floats values) {
    const Floats large = rounder(values) * 1.5F;
    return (values + large) - large;
  }

  /// As `to_e4m3` and `to_e2m1`, but in signed bytes.
  HALFBYTE_INLINE static Ints codes(Floats values) {
    const Floats magnitudes = clamped(Floats(Words(values) & 0x7FFFFFFF), 0, kLargest);
    const Floats large = rounder(magnitudes);
    // The steps within the binade, with its leading one, and the binades above the lowest.
    const Ints code = Ints(magnitudes + large) - Ints(large) +
                      ((Ints(large) - Ints(rounder(Floats{}))) >> (23 - kMantissaBits));
    const Ints negative = Ints(values) >> 31;
    return code | (kType == CodeType::e4m3 ? negative & -128 : negative & (code != 0) & 8);
  }
};

HALFBYTE_INLINE Floats gelu(Floats x) {
  return x /
         (1.0F + exponential(x * multiply_add(x * x, broadcast(-0.0713548163F), broadcast(-1.59576912F))));
}

/// The even and the odd ones among two vectors' worth of floats.
struct Pairs {
  HALFBYTE_INLINE explicit Pairs(const float* from)
      : even(shuffle<alternate_lane<0>>(load<Floats>(from), load<Floats>(from + kLanes))),
        odd(shuffle<alternate_lane<1>>(load<Floats>(from), load<Floats>(from + kLanes))) {}

  Floats even;
  Floats odd;
};

/// The vector from element `index` of an array of `count`, with `filler` past the end.
HALFBYTE_INLINE Floats load_within(const void* data, DType dtype, std::int64_t index, std::int64_t count,
                                   float filler) {
  if (index + kLanes <= count) return load_floats(data, dtype, index);
  float values[kLanes];
  for (int i = 0; i < kLanes; ++i)
    values[i] = index + i < count ? load_float(data, dtype, index + i) : filler;
  return load<Floats>(values);
}

}  // namespace
}  // namespace halfbyte::cpu
