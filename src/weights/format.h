#pragma once

#include <cstdint>

#include "halfbyte/tensor.h"

namespace halfbyte {

/// What the code of one weight is.
enum class Element { int2, int3, int4, int8, e2m1, e4m3, float16, bfloat16, float32 };

constexpr int bits_of(Element element) {
  constexpr int kBits[] = {2, 3, 4, 8, 4, 8, 16, 16, 32};
  return kBits[static_cast<int>(element)];
}

/// `bits` is 2, 3, 4 or 8.
constexpr Element integer_element(int bits) {
  return bits == 8 ? Element::int8 : static_cast<Element>(bits - 2);
}

/// `bits` is 4 or 8.
constexpr Element float_element(int bits) { return bits == 4 ? Element::e2m1 : Element::e4m3; }

constexpr Element dense_element(DType dtype) {
  return dtype == DType::float32   ? Element::float32
         : dtype == DType::float16 ? Element::float16
                                   : Element::bfloat16;
}

enum class ZeroKind { symmetric, integer, offset };

/// A weight matrix without its values: enough to choose its kernels and to know its size.
struct WeightFormat {
  std::int64_t out_features = 0;
  std::int64_t in_features = 0;
  Element element = Element::int4;
  std::int64_t group_size = 0;  ///< Columns that share a scale. Unused if dense.
  ZeroKind zero_kind = ZeroKind::symmetric;
  std::int64_t ordered_columns = 0;  ///< The length of the input order; 0 if there is none.
  bool int8_inputs = false;          ///< A W8A8 layer.
  bool fp8_inputs = false;           ///< As in QuantizedMatrix.

  constexpr int bits() const { return bits_of(element); }
  constexpr bool dense() const { return bits() >= 16; }
  constexpr bool float_codes() const { return element == Element::e2m1 || element == Element::e4m3; }
  constexpr DType dense_dtype() const {
    return element == Element::float32    ? DType::float32
           : element == Element::bfloat16 ? DType::bfloat16
                                          : DType::float16;
  }
  constexpr std::int64_t columns() const { return ordered_columns > 0 ? ordered_columns : in_features; }

  friend constexpr bool operator==(const WeightFormat&, const WeightFormat&) = default;
};

/// Of a float matrix [N, K].
inline WeightFormat dense_format(const TensorView& weight, DType dtype) {
  return {weight.shape[0], weight.shape[1], dense_element(dtype)};
}

}  // namespace halfbyte
