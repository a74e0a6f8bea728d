// Loads, stores, reductions and functions, on top of the vector layer that the build has chosen.
#pragma once

#include HALFBYTE_ISA_HEADER

namespace halfbyte::cpu {
namespace {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr int kLineBytes = 64;

template <class Vector>
HALFBYTE_INLINE Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
HALFBYTE_INLINE void store(void* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}

HALFBYTE_INLINE Floats broadcast(float value) { return value - Floats{}; }
HALFBYTE_INLINE Floats as_floats(Ints values) { return __builtin_convertvector(values, Floats); }

/// `a`, unless `b` is larger. A NaN in `b` is ignored.
HALFBYTE_INLINE Floats larger(Floats a, Floats b) { return b > a ? b : a; }

/// The vector that starts at element `index` of an array of any float type.
HALFBYTE_INLINE Floats load_floats(const void* data, DType dtype, std::int64_t index) {
  if (dtype == DType::float32) return load<Floats>(static_cast<const float*>(data) + index);
  const auto halves = load<Halves>(static_cast<const std::uint16_t*>(data) + index);
  return dtype == DType::float16 ? float16_to_floats(halves) : Floats(widen(halves) << 16);
}

HALFBYTE_INLINE void store_floats(void* data, DType dtype, std::int64_t index, Floats values) {
  if (dtype == DType::float32) {
    store(static_cast<float*>(data) + index, values);
  } else if (dtype == DType::float16) {
    store(static_cast<std::uint16_t*>(data) + index, floats_to_float16(values));
  } else {
    const auto bits = Words(values);
    const Words rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
    const auto is_nan = Ints(bits & 0x7FFFFFFF) > 0x7F800000;
    store(static_cast<std::uint16_t*>(data) + index, narrow(is_nan ? Words{} + 0x7FC0 : rounded));
  }
}

/// Converts `count` elements of an array, from element `first`, and fills up to `padded` with zeros.
HALFBYTE_INLINE void read_row(const void* data, DType dtype, std::int64_t first, std::int64_t count,
                              float* to, std::int64_t padded) {
  std::int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store(to + i, load_floats(data, dtype, first + i));
  for (; i < count; ++i) to[i] = load_float(data, dtype, first + i);
  for (; i < padded; ++i) to[i] = 0;
}

HALFBYTE_INLINE void read_row(const TensorView& tensor, std::int64_t first, std::int64_t count, float* to,
                              std::int64_t padded) {
  read_row(tensor.data, tensor.dtype, first, count, to, padded);
}

HALFBYTE_INLINE void write_row(void* data, DType dtype, std::int64_t first, std::int64_t count,
                               const float* from) {
  std::int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store_floats(data, dtype, first + i, load<Floats>(from + i));
  for (; i < count; ++i) store_float(data, dtype, first + i, from[i]);
}

HALFBYTE_INLINE void write_row(const TensorView& tensor, std::int64_t first, std::int64_t count,
                               const float* from) {
  write_row(tensor.data, tensor.dtype, first, count, from);
}

HALFBYTE_INLINE Ints lane_numbers() {
  constexpr std::int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kNumbers);
}

/// Lane i of the result is lane `kSource(i)` of a followed by b.
template <int (*kSource)(int), int... kLane>
HALFBYTE_INLINE Floats shuffle_lanes(Floats a, Floats b, std::integer_sequence<int, kLane...> /*lanes*/) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kSource(kLane)...);
#else
  return __builtin_shuffle(a, b, Ints{std::integral_constant<int, kSource(kLane)>::value...});
#endif
}

template <int (*kSource)(int)>
HALFBYTE_INLINE Floats shuffle(Floats a, Floats b) {
  return shuffle_lanes<kSource>(a, b, std::make_integer_sequence<int, kLanes>());
}

template <int kDistance>
constexpr int swapped_lane(int lane) {
  return lane ^ kDistance;
}

template <int kParity>
constexpr int alternate_lane(int lane) {
  return 2 * lane + kParity;
}

template <int kDistance = kLanes / 2>
HALFBYTE_INLINE float sum_of_lanes(Floats values) {
  values += shuffle<swapped_lane<kDistance>>(values, values);
  if constexpr (kDistance > 1) return sum_of_lanes<kDistance / 2>(values);
  return values[0];
}

template <int kDistance = kLanes / 2>
HALFBYTE_INLINE float largest_lane(Floats values) {
  values = larger(values, shuffle<swapped_lane<kDistance>>(values, values));
  if constexpr (kDistance > 1) return largest_lane<kDistance / 2>(values);
  return values[0];
}

/// Adding this to a float below 2^22 rounds it to an integer, which the low bits of the sum then hold.
inline constexpr float kRounder = 0x1.8p23F;

HALFBYTE_INLINE Ints round_to_ints(Floats values) {
  return Ints(Words(values + kRounder) - Words(broadcast(kRounder)));
}

/// e^x within 2 units in the last place; 0 below -87.7, infinite above 88.4, exactly 1 at 0.
HALFBYTE_INLINE Floats exponential(Floats x) {
  x = x < -88.0F ? broadcast(-88.0F) : x;
  x = x > 89.0F ? broadcast(89.0F) : x;
  const Ints twos = round_to_ints(x * 1.44269504F);
  // ln 2 in two parts, the first so short that its product is exact.
  Floats rest = multiply_add(as_floats(twos), broadcast(-0.693359375F), x);
  rest = multiply_add(as_floats(twos), broadcast(2.12194440e-4F), rest);
  Floats series = broadcast(1.0F / 5040);
  HALFBYTE_UNROLL
  for (const float factorial : {720.0F, 120.0F, 24.0F, 6.0F, 2.0F, 1.0F, 1.0F}) {
    series = multiply_add(series, rest, broadcast(1 / factorial));
  }
  return series * Floats(Words(twos + 127) << 23);
}

struct SineCosine {
  Floats cosine;
  Floats sine;
};

/// Within 2e-7 for angles up to 1e8. Whole half turns are taken out in double precision.
HALFBYTE_INLINE SineCosine sine_cosine(Floats angles) {
  using Doubles = double __attribute__((vector_size(8 * kLanes)));
  constexpr double kPi = 3.141592653589793;
  constexpr double kDoubleRounder = 0x1.8p52;
  const Doubles wide = __builtin_convertvector(angles, Doubles);
  const Doubles halves = (wide * (1 / kPi) + kDoubleRounder) - kDoubleRounder;
  const Floats rest = __builtin_convertvector(wide - halves * kPi, Floats);
  const Words sign = Words(__builtin_convertvector(halves, Ints)) << 31;
  const Floats square = rest * -rest;
  Floats cosine = broadcast(1.0F / 479001600);
  Floats sine = broadcast(1.0F / 6227020800.0F);
  HALFBYTE_UNROLL
  for (const auto& [even, odd] : {std::pair{3628800.0F, 39916800.0F},
                                  {40320.0F, 362880.0F},
                                  {720.0F, 5040.0F},
                                  {24.0F, 120.0F},
                                  {2.0F, 6.0F},
                                  {1.0F, 1.0F}}) {
    cosine = multiply_add(cosine, square, broadcast(1 / even));
    sine = multiply_add(sine, square, broadcast(1 / odd));
  }
  return {Floats(Words(cosine) ^ sign), Floats(Words(sine * rest) ^ sign)};
}

HALFBYTE_INLINE Floats silu(Floats x) { return x / (1.0F + exponential(-x)); }

HALFBYTE_INLINE Floats gated(const Gating& gating, Floats gate, Floats up) {
  const Floats limit = broadcast(gating.limit);
  const Floats g = -larger(-gate, -limit);
  const Floats u = -larger(-larger(up, -limit), -limit);
  const Floats bend = gating.cubic == 0 ? Floats{} : gating.cubic * g * g;  // 0 times infinity is NaN.
  return g / (1.0F + exponential(-g * (gating.slope + bend))) * (u + gating.shift);
}

/// values * weight / sqrt(mean(values^2) + epsilon), where a null weight is 1. `values` is padded with zeros
/// to whole vectors.
inline void rms_norm(float* values, std::int64_t count, const float* weight, float epsilon) {
  Floats squares{};
  for (std::int64_t i = 0; i < count; i += kLanes) {
    squares = multiply_add(load<Floats>(values + i), load<Floats>(values + i), squares);
  }
  const float factor = 1 / std::sqrt(sum_of_lanes(squares) / static_cast<float>(count) + epsilon);
  for (std::int64_t i = 0; i < count; ++i)
    values[i] = values[i] * factor * (weight != nullptr ? weight[i] : 1);
}

/// Asks for memory that a loop over `bytes` at a time will reach a little later.
HALFBYTE_INLINE void prefetch_ahead(const std::byte* data, int bytes) {
  constexpr int kDistanceBytes = 4096;
  HALFBYTE_UNROLL
  for (int i = 0; i < bytes; i += kLineBytes) __builtin_prefetch(data + kDistanceBytes + i);
}

/// Rows of floats in scratch memory are padded to this, the widest vector.
inline constexpr int kRowPadding = 16;

[[gnu::noinline]] inline Floats load_tail(const void* data, DType dtype, std::int64_t index,
                                          std::int64_t count) {
  float values[kLanes];
  read_row(data, dtype, index, count, values, kLanes);
  return load<Floats>(values);
}

/// The vector at `index`, of whose elements only `count` may exist. The others are 0.
HALFBYTE_INLINE Floats load_some(const TensorView& tensor, std::int64_t index, std::int64_t count) {
  return count >= kLanes ? load_floats(tensor.data, tensor.dtype, index)
                         : load_tail(tensor.data, tensor.dtype, index, count);
}

HALFBYTE_INLINE Floats sigmoid(Floats x) { return 1.0F / (1.0F + exponential(-x)); }

/// cap * tanh(x / cap), within about 1e-7 of the cap.
HALFBYTE_INLINE Floats soft_capped(Floats x, float cap) {
  return cap - 2 * cap / (1.0F + exponential(x * (2 / cap)));
}

/// Layer norm in place, with the parameters from element `first`. `values` is padded with zeros.
inline void layer_normalize(float* values, std::int64_t count, const TensorView& weight,
                            const TensorView& bias, std::int64_t first, float epsilon) {
  Floats sums{};
  for (std::int64_t i = 0; i < count; i += kLanes) sums += load<Floats>(values + i);
  const float mean = sum_of_lanes(sums) / static_cast<float>(count);
  for (std::int64_t i = count; i % kLanes != 0; ++i) values[i] = mean;
  Floats squares{};
  for (std::int64_t i = 0; i < count; i += kLanes) {
    const Floats centred = load<Floats>(values + i) - mean;
    squares = multiply_add(centred, centred, squares);
  }
  const float factor = 1 / std::sqrt(sum_of_lanes(squares) / static_cast<float>(count) + epsilon);
  for (std::int64_t i = 0; i < count; i += kLanes) {
    store(values + i,
          multiply_add((load<Floats>(values + i) - mean) * factor, load_some(weight, first + i, count - i),
                       load_some(bias, first + i, count - i)));
  }
}

}  // namespace
}  // namespace halfbyte::cpu
