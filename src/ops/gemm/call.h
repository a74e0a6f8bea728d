// What a linear layer is, and what one call of it computes. The reference and both devices take these
// structs.
#pragma once

#include <cstdint>
#include <span>

#include "halfbyte/adaptive_norm.h"
#include "halfbyte/epilogue.h"
#include "halfbyte/linear.h"
#include "halfbyte/svdq_weights.h"
#include "weights/format.h"

namespace halfbyte {

/// A layer without its values. In an SVDQuant or W8A8 layer, the compute type says what the operands are:
///
///   floating   (x + shift) / smooth, and the weights as they are.
///   int4       Codes of `input_type()` from a quantizer of the layer's `dtype`, and the weights as they are.
///   fp8        E4M3 codes, and weights rounded to E4M3. With t the largest magnitude among a row's
///              group scales, a weight is e4m3(value(code) * (scale * (kFp8LargestScale / t))), and
///              stands for t / kFp8LargestScale times as much.
///   int8       W8A8: int8 codes from a float32 quantizer, less their zero, summed exactly.
///              With 4-bit weights, on the CPU only: (x + shift) / smooth, rounded to int8 in small
///              blocks.
struct LinearFormat : WeightFormat {
  static constexpr float kFp8LargestScale = 32;

  int matrices = 1;  ///< Several, which only a weight-only layer can have, make its calls grouped GEMMs.

  /// The rest belongs to SVDQuant and W8A8 layers, which have a compute type other than `automatic`.
  Activations compute = Activations::automatic;
  std::int64_t rank = 0;
  bool shifted = false;
  DType dtype = DType::bfloat16;

  bool stacked = false;  ///< Made by `Linear::blank_stack`, and so grouped even with one matrix.

  constexpr bool grouped() const { return matrices > 1 || stacked; }
  constexpr bool weight_only() const { return compute == Activations::automatic; }

  constexpr CodeType weight_type() const {
    return element == Element::int8   ? CodeType::int8
           : element == Element::e2m1 ? CodeType::e2m1
                                      : CodeType::int4;
  }

  /// Whether the layer has an `ActivationQuantizer`, and so also takes `ActivationCodes`.
  constexpr bool takes_codes() const {
    return compute == Activations::int4 || compute == Activations::fp8 ||
           (compute == Activations::int8 && element == Element::int8);
  }

  /// If it `takes_codes`.
  constexpr CodeType input_type() const {
    if (compute == Activations::fp8) return CodeType::e4m3;
    return shifted ? CodeType::uint4 : weight_type();
  }
};

/// `weights` is int4, e2m1 or int8.
constexpr LinearFormat svdq_format(std::int64_t outputs, std::int64_t inputs, CodeType weights,
                                   std::int64_t rank = 0, bool shifted = false, DType dtype = DType::bfloat16,
                                   Activations compute = Activations::floating) {
  const bool w8a8 = weights == CodeType::int8;
  const Element element = w8a8 ? Element::int8 : weights == CodeType::e2m1 ? Element::e2m1 : Element::int4;
  return {{outputs, inputs, element, group_size_of(weights, inputs), ZeroKind::symmetric, 0, w8a8},
          1,
          compute,
          rank,
          shifted,
          dtype};
}

/// Of valid weights.
inline LinearFormat svdq_format(const SvdqWeights& weights, Activations compute) {
  const QuantizedMatrix& matrix = weights.residual;
  const CodeType narrow = weights.e2m1 ? CodeType::e2m1 : CodeType::int4;
  return svdq_format(matrix.out_features, matrix.in_features, matrix.int8_inputs ? CodeType::int8 : narrow,
                     weights.low_rank.rank, weights.shifted, weights.dtype, compute);
}

/// A layer's quantizer, as yet without its tensors.
inline ActivationQuantizer layer_quantizer(const LinearFormat& format,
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
struct GemmCall {
  TensorView x;  ///< [M, K], or no tensor.

  /// [M, as the epilogue says]. Of x's type or float32; without x, of any type that x could have, or float32.
  TensorView y;

  ActivationCodes codes;  ///< Instead of x, of the layer's `input_type()`.

  /// For a grouped layer: int32 [matrices + 1], rising within 0 to M. Matrix i takes the
  /// rows from row_starts[i] up to the next start, and other rows of y are left alone. It is read on the
  /// device, so a captured call can be replayed. Only the CPU checks the values; a GPU keeps within the
  /// tensors whatever they are.
  TensorView row_starts;

  /// Promises that another grouped call has read these starts since they were written. Such a call lets later
  /// kernels begin only once the earlier ones have ended, so a GPU can fetch this call's weights beside it.
  bool settled_row_starts = false;

  /// float32 [K]. If given, each row of x is first replaced by x * norm_weight / sqrt(mean(x^2) +
  /// norm_epsilon). Like the weights, it may be read before earlier work on the stream has finished.
  TensorView norm_weight;
  float norm_epsilon = 0;

  AdaptiveNorm adaptive_norm;  ///< For SVDQuant and W8A8 layers, in place of that norm.

  /// On the host: one for each 16 ranks, or empty for ones. Ranks with a scale of 0 change no bit of the
  /// result.
  std::span<const float> rank_scales;

  Epilogue epilogue;
  Stream stream;
  Workspace workspace;

  std::int64_t rows() const { return x ? x.shape[0] : codes.codes.shape[0]; }

  /// The same call for some rows of x, in a layer of one matrix and without a further stage.
  GemmCall slice(std::int64_t first, std::int64_t count) const {
    GemmCall part = *this;
    for (TensorView* rows :
         {&part.x, &part.y, &part.epilogue.row_scales, &part.epilogue.gate, &part.epilogue.residual}) {
      if (*rows) *rows = rows->slice(0, first, count);
    }
    return part;
  }
};

constexpr bool is_gated(Nonlinearity nonlinearity) {
  return nonlinearity == Nonlinearity::glu || nonlinearity == Nonlinearity::swiglu;
}

/// Whether it has a part that only the tile kernels of SVDQuant and W8A8 layers have.
constexpr bool has_svdq_stage(const Epilogue& epilogue) {
  return epilogue.stage.index() != 0 || epilogue.residual_gate.rank > 0 ||
         (epilogue.nonlinearity != Nonlinearity::none && epilogue.nonlinearity != Nonlinearity::swiglu);
}

/// The gate or the residual, if it has one.
constexpr const TensorView& epilogue_operand(const Epilogue& epilogue) {
  return epilogue.gate.rank > 0 ? epilogue.gate : epilogue.residual;
}

/// The columns of y in a layer of `outputs` channels.
constexpr std::int64_t output_columns(std::int64_t outputs, const Epilogue& epilogue) {
  if (std::holds_alternative<LinearAttention>(epilogue.stage)) return outputs / 3;
  return is_gated(epilogue.nonlinearity) ? outputs / 2 : outputs;
}

}  // namespace halfbyte
