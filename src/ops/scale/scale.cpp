#include "ops/scale/scale.h"

#include "core/tensor_checks.h"

namespace halfbyte::ops {

void scale(const ScaleCall& call) {
  const TensorView& x = call.x;
  check_tensor("x", x, {kAnySize, kAnySize}, x.dtype, x.device);
  check_float("x", x);
  check_tensor("y", call.y, {x.shape[0], x.shape[1]}, x.dtype, x.device);
  if (call.norm_weight) check_tensor("norm_weight", call.norm_weight, {x.shape[1]}, DType::float32, x.device);
  if (x.elements() > 0) HALFBYTE_ON_DEVICE(x.device, scale(call));
}

}  // namespace halfbyte::ops
