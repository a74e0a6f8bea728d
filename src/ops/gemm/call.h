// The GEMM of an SVDQuant or W8A8 layer, in which both operands are codes with scales. The reference and
// both back ends take these structs; src/ops checks them first.
#pragma once

#include <cstdint>
#include <span>

#include "halfbyte/epilogue.h"
#include "halfbyte/linear.h"
#include "halfbyte/svdq_weights.h"

namespace halfbyte {

/// What happens to the GEMM p = x * W^T + bias, in float32, before it is stored.
enum class Ending {
  none,    ///< y = p
  add,     ///< y = other + p
  gate,    ///< y = silu(other) * p
  swiglu,  ///< y[m, j] = silu(p[m, 2j]) * p[m, 2j + 1], so y has N / 2 columns
};

/// Matrices have contiguous rows and any row stride.
struct LinearCall {
  TensorView x;  ///< [M, K]
  TensorView y;  ///< [M, N], of x's type or float32. Must not overlap x.

  /// float32 [K]. If given, each row of x is first replaced by x * norm_weight / sqrt(mean(x^2) +
  /// norm_epsilon).
  /// Like the weights, it may be read before earlier work on the stream has finished.
  TensorView norm_weight;
  float norm_epsilon = 0;

  /// Optional float32 [M]: multiplies each row of x * W^T, before the bias.
  TensorView row_scales;

  Ending ending = Ending::none;
  TensorView other;  ///< For `add` and `gate`: y's shape and type. May be y itself.

  Stream stream;
  Workspace workspace;
};

/// A layer without its values. The route says what the two operands are:
///
///   floating   (x + shift) / smooth, and the weights as they are.
///   int4       Codes of `input_type()` from a quantizer of the layer's `dtype`, and the weights as they are.
///   fp8        E4M3 codes, and weights rounded to E4M3. With t the largest magnitude among a row's
///              group scales, a weight is e4m3(value(code) * (scale * (kFp8LargestScale / t))), and
///              stands for t / kFp8LargestScale times as much.
///   int8       W8A8: int8 codes from a float32 quantizer, less their zero, summed exactly.
///              With 4-bit weights, on the CPU only: (x + shift) / smooth, rounded to int8 in small
///              blocks.
struct ScaledFormat {
  static constexpr float kFp8LargestScale = 32;

  std::int64_t out_features = 0;
  std::int64_t in_features = 0;
  CodeType weights = CodeType::int4;  ///< int4, e2m1 or int8.
  std::int64_t rank = 0;
  bool shifted = false;
  DType dtype = DType::bfloat16;
  Activations route = Activations::floating;  ///< Never `automatic` in a layer. W8A8 on a GPU has `int8`.

  /// Whether the route has an `ActivationQuantizer`, and so also takes `ActivationCodes`.
  constexpr bool takes_codes() const {
    return route == Activations::int4 || route == Activations::fp8 ||
           (route == Activations::int8 && weights == CodeType::int8);
  }

  /// If it `takes_codes`.
  constexpr CodeType input_type() const {
    if (route == Activations::fp8) return CodeType::e4m3;
    return shifted ? CodeType::uint4 : weights;
  }
};

/// The format of valid weights on a route.
inline ScaledFormat scaled_format(const SvdqWeights& weights, Activations route) {
  const QuantizedMatrix& matrix = weights.residual;
  const CodeType narrow = weights.e2m1 ? CodeType::e2m1 : CodeType::int4;
  return {matrix.out_features,
          matrix.in_features,
          matrix.int8_inputs ? CodeType::int8 : narrow,
          weights.low_rank.rank,
          weights.shifted,
          weights.dtype,
          route};
}

/// A layer's quantizer, as yet without its tensors.
inline ActivationQuantizer layer_quantizer(const ScaledFormat& format,
                                           const std::optional<Int8Inputs>& int8) {
  const CodeType type = format.takes_codes() ? format.input_type() : CodeType::int8;
  return {.type = type,
          .dtype = type == CodeType::int8 ? DType::float32 : format.dtype,
          .shift = format.shifted ? SvdqWeights::kShift : 0,
          .int8 = int8.value_or(Int8Inputs{})};
}

/// z = activations * weights^T + bias + (low_rank * rank_scales) * up^T, and then the epilogue. A GPU rounds
/// low_rank * rank_scales, and operands that it widens to 16 bits, to the layer's `dtype`.
///
/// Matrices have contiguous rows and any row stride. Outputs overlap no input.
struct ScaledCall {
  TensorView x;           ///< [M, K], or no tensor.
  ActivationCodes codes;  ///< Instead of x, of the layer's `input_type()`.

  /// [M, as the epilogue says]. Of x's type or float32; without x, of any type that x could have, or float32.
  TensorView y;

  /// On the host: one for each 16 ranks, or empty for ones. Ranks with a scale of 0 change no bit of the
  /// result.
  std::span<const float> rank_scales;

  Epilogue epilogue;

  // As in LinearCall. Only for W8A8 layers of rank 0 that are given x, and with an empty epilogue.
  TensorView norm_weight;
  float norm_epsilon = 0;
  Ending ending = Ending::none;
  TensorView other;

  Stream stream;
  Workspace workspace;

  std::int64_t rows() const { return x ? x.shape[0] : codes.codes.shape[0]; }
};

/// The columns of y in a layer of `outputs` channels.
constexpr std::int64_t output_columns(std::int64_t outputs, const Epilogue& epilogue,
                                      Ending ending = Ending::none) {
  if (std::holds_alternative<LinearAttention>(epilogue.stage)) return outputs / 3;
  return epilogue.nonlinearity == Nonlinearity::glu || ending == Ending::swiglu ? outputs / 2 : outputs;
}

}  // namespace halfbyte
