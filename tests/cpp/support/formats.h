// Short ways to write the formats and epilogues of tests.
#pragma once

#include "ops/gemm/cuda/output.h"

namespace halfbyte {

/// Integers, or float16.
constexpr Element element_of(int bits) { return bits == 16 ? Element::float16 : integer_element(bits); }

using cuda::Combine;

/// Adds swiglu, or `operand` as the gate or the residual.
inline Epilogue combined(Combine combine, const TensorView& operand, Epilogue epilogue = {}) {
  if (combine == Combine::swiglu) epilogue.nonlinearity = Nonlinearity::swiglu;
  if (combine == Combine::gate) epilogue.gate = operand;
  if (combine == Combine::residual) epilogue.residual = operand;
  return epilogue;
}

}  // namespace halfbyte
