#include "core/tensor_checks.h"

#include <algorithm>
#include <cstdlib>
#include <span>

namespace halfbyte::ops {
namespace {

void check_elements(std::string_view name, const TensorView& tensor, Shape shape, DType dtype,
                    Device device) {
  check_shape(name, tensor, shape);
  check_dtype(name, tensor, {dtype});
  check_device(name, tensor, device);
  const auto excess = reinterpret_cast<std::uintptr_t>(tensor.data) & (size_of(dtype) - 1U);
  if (excess != 0) {
    fail(name, ": expected an address that is a multiple of ", size_of(dtype), ", found a remainder of ",
         excess);
  }
}

/// Where a matrix lies, in bytes.
struct Footprint {
  explicit Footprint(const TensorView& matrix)
      : width(matrix.shape[1] * size_of(matrix.dtype)), pitch(matrix.strides[0] * size_of(matrix.dtype)) {
    const std::int64_t reach = (matrix.shape[0] - 1) * pitch;
    begin = reinterpret_cast<std::intptr_t>(matrix.data) + std::min<std::int64_t>(reach, 0);
    end = begin + std::abs(reach) + width;
    pitch = std::max(std::abs(pitch), width);
  }

  bool meets(std::int64_t from, std::int64_t to) const {
    if (to <= begin || from >= end) return false;
    const std::int64_t row = begin + std::max<std::int64_t>(from - begin, 0) / pitch * pitch;
    return from < row + width || to > row + pitch;
  }

  std::int64_t width;
  std::int64_t pitch;
  std::int64_t begin = 0;
  std::int64_t end = 0;
};

}  // namespace

void check_tensor(std::string_view name, const TensorView& tensor, Shape shape, DType dtype, Device device) {
  check_elements(name, tensor, shape, dtype, device);
  check_contiguous(name, tensor);
}

void check_matrix(std::string_view name, const TensorView& tensor, Shape shape, DType dtype, Device device) {
  check_elements(name, tensor, shape, dtype, device);
  if (tensor.strides[1] != 1 && tensor.shape[1] > 1 && tensor.shape[0] > 0) {
    fail(name, ": expected contiguous rows, found a column stride of ", tensor.strides[1]);
  }
}

void check_float(std::string_view name, const TensorView& tensor) {
  check_dtype(name, tensor, {DType::float32, DType::float16, DType::bfloat16});
}

void check_host_floats(std::string_view name, const TensorView& tensor, Shape shape) {
  check_tensor(name, tensor, shape, tensor.dtype, Device::cpu());
  check_float(name, tensor);
}

void check_activation_dtype(std::string_view name, const TensorView& tensor, Device device) {
  if (device.kind == DeviceKind::cpu) {
    check_float(name, tensor);
  } else {
    check_dtype(name, tensor, {DType::float16, DType::bfloat16});
  }
}

void check_disjoint(std::string_view name, const TensorView& output, std::string_view input_name,
                    const TensorView& input) {
  if (output.elements() == 0 || input.elements() == 0) return;
  if (output.shape[0] > 1 && std::abs(output.strides[0]) < output.shape[1]) {
    fail(name, ": expected a row stride of at least ", output.shape[1], ", found ", output.strides[0]);
  }
  const Footprint written(output);
  const Footprint read(input);
  if (written.end <= read.begin || read.end <= written.begin) return;
  // Two column ranges of one buffer interleave without touching.
  for (std::int64_t row = written.begin; row < written.end; row += written.pitch) {
    if (read.meets(row, row + written.width)) {
      fail(name, ": expected memory of its own, found an overlap with ", input_name);
    }
  }
}

void check_indices(const TensorView& indices, std::int64_t limit, Device device) {
  check_tensor("indices", indices, {kAnySize}, DType::int32, device);
  if (device.kind != DeviceKind::cpu) return;
  for (const auto index : std::span(static_cast<const std::int32_t*>(indices.data), indices.shape[0])) {
    if (index < 0 || index >= limit) fail("indices: expected 0 to ", limit - 1, ", found ", index);
  }
}

void check_workspace(const Workspace& workspace) {
  if (workspace.data == nullptr && workspace.bytes > 0)
    fail("workspace: expected data, found a null pointer");
  const auto excess = reinterpret_cast<std::uintptr_t>(workspace.data) % 256;
  if (excess != 0) {
    fail("workspace: expected an address that is a multiple of 256, found a remainder of ", excess);
  }
}

std::int64_t checked_rows(std::int64_t rows) {
  if (rows < 0) fail("rows: expected at least 0, found ", rows);
  return rows;
}

}  // namespace halfbyte::ops
