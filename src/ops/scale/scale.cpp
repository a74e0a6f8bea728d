#include "ops/scale/scale.h"

#include "core/tensor_checks.h"

namespace halfbyte::ops {

void scale(const TensorView& x, float factor, Stream stream) {
  check_tensor("x", x, {kAnySize, kAnySize}, x.dtype, x.device);
  check_float("x", x);
  if (x.elements() > 0) HALFBYTE_ON_DEVICE(x.device, scale(x, factor, stream));
}

}  // namespace halfbyte::ops
