// Multiplying a matrix by a number.
#pragma once

#include "device/dispatch.h"
#include "halfbyte/tensor.h"

namespace halfbyte {

namespace ops {
/// x *= factor, in float32. x is a contiguous float matrix.
void scale(const TensorView& x, float factor, Stream stream);
}  // namespace ops

HALFBYTE_DECLARE_KERNELS(void scale(const TensorView& x, float factor, Stream stream);)

}  // namespace halfbyte
