// Where a GEMM's results go, as a kernel argument.
#pragma once

#include <cstdint>
#include "ops/gemm/call.h"

namespace halfbyte::cuda {

/// Turns a channel's accumulator into its product.
struct ChannelAffine {
  float scale;
  float bias;
};

/// The part of an `Epilogue` that joins two values, as kernels take it.
enum class Combine { none, residual, gate, swiglu };

inline Combine combine_of(const Epilogue& epilogue) {
  if (epilogue.nonlinearity == Nonlinearity::swiglu) return Combine::swiglu;
  return epilogue.gate ? Combine::gate : epilogue.residual ? Combine::residual : Combine::none;
}

struct Output {
  void* y;
  const void* operand;  ///< The residual or the gate.
  std::int64_t y_stride;
  std::int64_t operand_stride;
  const ChannelAffine* affine;  ///< For `channels`, rounded up to an even number.
  const float* row_scales;      ///< Null for ones.
  int tokens;
  int channels;
  Combine combine;
  bool float32;  ///< The type of y and operand; otherwise that of the activations.
  bool paired;   ///< Channels 2i and 2i + 1 always form one aligned vector.
  Gating gating;
};

inline Output make_output(const GemmCall& call, std::int64_t channels, const ChannelAffine* affine) {
  const auto pair_aligned = [](const TensorView& matrix) {
    return reinterpret_cast<std::uintptr_t>(matrix.data) % (2 * size_of(matrix.dtype)) == 0 &&
           matrix.strides[0] % 2 == 0;
  };
  const TensorView& operand = epilogue_operand(call.epilogue);
  const bool float32 = call.y.dtype == DType::float32;
  return {call.y.data,
          operand.data,
          call.y.strides[0],
          operand.strides[0],
          affine,
          static_cast<const float*>(call.epilogue.row_scales.data),
          static_cast<int>(call.y.shape[0]),
          static_cast<int>(channels),
          combine_of(call.epilogue),
          float32,
          channels % 2 == 0 && pair_aligned(call.y) && pair_aligned(operand),
          call.epilogue.gating};
}

}  // namespace halfbyte::cuda
