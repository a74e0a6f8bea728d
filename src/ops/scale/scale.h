// The arithmetic on whole rows that lies between a decoder's GEMMs.
#pragma once

#include "device/dispatch.h"
#include "halfbyte/tensor.h"

namespace halfbyte {

/// y = cap(factor * (norm(x) + y)), in float32. Without `adds`, y is not read.
struct ScaleCall {
  TensorView x;  ///< A contiguous float matrix.
  TensorView y;  ///< Of x's shape and type. It may be x.

  TensorView norm_weight;  ///< Optional, as in GemmCall.
  float norm_epsilon = 0;
  bool adds = false;
  float factor = 1;
  float soft_cap = 0;  ///< If not 0, cap(z) is soft_cap * tanh(z / soft_cap).
  Stream stream;
};

namespace ops {
void scale(const ScaleCall& call);
}  // namespace ops

HALFBYTE_DECLARE_KERNELS(void scale(const ScaleCall& call);)

}  // namespace halfbyte
