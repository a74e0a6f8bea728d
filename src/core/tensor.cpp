#include "halfbyte/tensor.h"

#include "core/check.h"

namespace halfbyte {

std::string to_string(DType dtype) {
  constexpr std::array kNames{"float32", "float16", "bfloat16", "int8", "uint8", "int16", "int32", "int64"};
  return kNames.at(static_cast<std::size_t>(dtype));
}

TensorView::TensorView(const void* data, DType dtype, std::span<const std::int64_t> shape, Device device)
    : data(const_cast<void*>(data)), dtype(dtype), device(device), rank(static_cast<int>(shape.size())) {
  if (rank > kMaxRank) fail("tensor: expected at most ", kMaxRank, " axes, found ", rank);
  std::int64_t stride = 1;
  for (int axis = rank - 1; axis >= 0; --axis) {
    if (shape[axis] < 0) fail("tensor: expected sizes of at least 0, found ", shape[axis]);
    this->shape[axis] = shape[axis];
    strides[axis] = stride;
    stride *= shape[axis];
  }
}

std::int64_t TensorView::elements() const {
  std::int64_t count = rank > 0 ? 1 : 0;
  for (int axis = 0; axis < rank; ++axis) count *= shape[axis];
  return count;
}

bool TensorView::is_contiguous() const {
  if (elements() == 0) return true;
  std::int64_t stride = 1;
  for (int axis = rank - 1; axis >= 0; --axis) {
    if (shape[axis] != 1 && strides[axis] != stride) return false;
    stride *= shape[axis];
  }
  return true;
}

TensorView TensorView::slice(int axis, std::int64_t first, std::int64_t count) const {
  if (axis < 0 || axis >= rank || first < 0 || count < 0 || first + count > shape[axis]) {
    fail("slice: ", count, " indices from ", first, " on axis ", axis, " do not fit shape ",
         shape_text(*this));
  }
  TensorView part = *this;
  part.data = static_cast<char*>(data) + first * strides[axis] * size_of(dtype);
  part.shape[axis] = count;
  return part;
}

}  // namespace halfbyte
