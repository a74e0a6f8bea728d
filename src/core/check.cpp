#include "core/check.h"

#include <algorithm>
#include <span>

namespace halfbyte {
namespace {

std::string list_text(std::span<const std::int64_t> values, bool wildcards) {
  std::string text;
  for (const std::int64_t value : values) {
    text += text.empty() ? "" : ", ";
    text += wildcards && value == kAnySize ? "any" : std::to_string(value);
  }
  return concat('[', text, ']');
}

}  // namespace

std::string shape_text(const TensorView& tensor) {
  return list_text(std::span(tensor.shape).first(tensor.rank), false);
}

void check_shape(std::string_view name, const TensorView& tensor, std::initializer_list<std::int64_t> shape) {
  const auto fits = [](std::int64_t wanted, std::int64_t size) {
    return size >= 0 && (wanted == kAnySize || wanted == size);
  };
  if (!std::ranges::equal(shape, std::span(tensor.shape).first(tensor.rank), fits)) {
    fail(name, ": expected shape ", list_text(shape, true), ", found ", shape_text(tensor));
  }
  if (tensor.data == nullptr && tensor.elements() > 0) fail(name, ": expected data, found a null pointer");
}

void check_dtype(std::string_view name, const TensorView& tensor, std::initializer_list<DType> allowed) {
  if (std::ranges::find(allowed, tensor.dtype) != allowed.end()) return;
  std::string names;
  for (const DType dtype : allowed) names += concat(names.empty() ? "" : " or ", to_string(dtype));
  fail(name, ": expected ", names, ", found ", to_string(tensor.dtype));
}

void check_device(std::string_view name, const TensorView& tensor, Device device) {
  if (tensor.device == device) return;
  fail(name, ": expected a tensor on ", to_string(device), ", found one on ", to_string(tensor.device));
}

void check_contiguous(std::string_view name, const TensorView& tensor) {
  if (tensor.is_contiguous()) return;
  fail(name, ": expected a contiguous tensor, found strides ",
       list_text(std::span(tensor.strides).first(tensor.rank), false), " for shape ", shape_text(tensor));
}

}  // namespace halfbyte
