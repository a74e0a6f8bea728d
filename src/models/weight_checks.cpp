#include "models/weight_checks.h"

#include "core/floats.h"
#include "core/tensor_checks.h"
#include "weights/find.h"
#include "weights/matrix.h"
#include "weights/stored.h"

namespace halfbyte::models {
namespace {

template <class Bits>
bool any_has_all(const TensorView& tensor, Bits mask) {
  const auto* values = static_cast<const Bits*>(tensor.data);
  return layouts::find_fault(tensor.elements(), [=](std::int64_t i) { return (values[i] & mask) == mask; }) >=
         0;
}

}  // namespace

void check_dense(const std::string& name, const TensorView& tensor,
                 std::initializer_list<std::int64_t> shape) {
  blame<CheckpointError>("", [&] {
    check_shape(name, tensor, shape);
    ops::check_float(name, tensor);
    layouts::check_readable(name, tensor);
  });
}

WeightFormat checked_format(const std::string& name, const Weight& weight) {
  if (const auto* matrix = std::get_if<QuantizedMatrix>(&weight)) {
    blame<CheckpointError>(name + ": ", [&] { layouts::validate(*matrix); });
    return layouts::format_of(*matrix);
  }
  const TensorView& tensor = std::get<DenseWeight>(weight).tensor;
  check_dense(name, tensor, {kAnySize, kAnySize});
  return dense_format(tensor, tensor.dtype);
}

void check_finite(const std::string& name, const TensorView& tensor) {
  if (tensor.dtype == DType::float32
          ? any_has_all<std::uint32_t>(tensor, 0x7F800000)
          : any_has_all<std::uint16_t>(tensor, tensor.dtype == DType::float16 ? 0x7C00 : 0x7F80)) {
    fail<CheckpointError>(name, ": expected finite values, found an infinity or a NaN");
  }
}

std::vector<float> checked_floats(const std::string& name, const Weight& weight,
                                  std::initializer_list<std::int64_t> shape) {
  const auto* dense = std::get_if<DenseWeight>(&weight);
  if (dense == nullptr) fail<CheckpointError>(name, ": expected a float vector, found a quantized matrix");
  check_dense(name, dense->tensor, shape);
  check_finite(name, dense->tensor);
  return to_floats(dense->tensor);
}

}  // namespace halfbyte::models
