#include "ops/elementwise/elementwise.h"
#include "ops/operands.h"

namespace halfbyte::rwkv {

void add(const TensorView& x, const TensorView& y, const TensorView& out, Stream stream) {
  ops::check_extent("x", x);
  ops::Operands operands(x.device);
  const ops::Shape shape{x.shape[0], x.shape[1]};
  operands.input("x", x, shape);
  operands.input("y", y, shape);
  operands.output("out", out, shape);
  operands.check_apart();
  if (x.shape[0] > 0) HALFBYTE_ON_DEVICE(x.device, add(x, y, out, stream));
}

void advance(const TensorView& counters, std::int32_t amount, Stream stream) {
  ops::check_tensor("x", counters, {kAnySize}, DType::int32, counters.device);
  if (counters.shape[0] > 0) HALFBYTE_ON_DEVICE(counters.device, advance(counters, amount, stream));
}

}  // namespace halfbyte::rwkv
