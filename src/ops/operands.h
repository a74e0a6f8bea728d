// Checks for operators with many tensors. Each throws an ArgumentError.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>
#include "core/tensor_checks.h"
#include "weights/matrix.h"

namespace halfbyte::ops {

/// The tensors of one call. It checks each as it is added, and at the end that no output meets another.
class Operands {
 public:
  explicit Operands(Device device) : device_(device) { entries_.reserve(32); }

  Device device() const { return device_; }
  bool on_gpu() const { return device_.kind == DeviceKind::cuda; }

  /// A float vector or matrix.
  void input(std::string_view name, const TensorView& tensor, Shape shape) {
    check_float(name, tensor);
    if (shape.size() == 1) {
      check_tensor(name, tensor, shape, tensor.dtype, device_);
      entries_.push_back({name, {tensor.data, tensor.dtype, {1, tensor.shape[0]}}});
    } else {
      check_matrix(name, tensor, shape, tensor.dtype, device_);
      entries_.push_back({name, tensor});
    }
  }

  void output(std::string_view name, const TensorView& tensor, Shape shape) {
    input(name, tensor, shape);
    entries_.back().written = true;
  }

  /// An input that may be the output `twin` itself.
  void input_or_same(std::string_view name, const TensorView& tensor, Shape shape, const TensorView& twin) {
    input(name, tensor, shape);
    if (tensor.data == twin.data && tensor.dtype == twin.dtype && tensor.strides[0] == twin.strides[0]) {
      entries_.pop_back();
    }
  }

  void check_apart() const {
    for (const Entry& output : entries_) {
      if (!output.written) continue;
      for (const Entry& other : entries_) {
        if (&other != &output) check_disjoint(output.name, output.matrix, other.name, other.matrix);
      }
    }
  }

 private:
  struct Entry {
    std::string_view name;
    TensorView matrix;
    bool written = false;
  };

  Device device_;
  std::vector<Entry> entries_;
};

/// Kernels count rows and channels in 32 bits.
inline void check_extent(std::string_view name, const TensorView& matrix) {
  check_shape(name, matrix, {kAnySize, kAnySize});
  constexpr std::int64_t kMaxRows = std::int64_t{1} << 30;
  if (matrix.shape[0] > kMaxRows || matrix.shape[1] < 1 || matrix.shape[1] > layouts::kMaxSize) {
    fail(name, ": expected at most ", kMaxRows, " rows of 1 to ", layouts::kMaxSize, " values, found shape ",
         shape_text(matrix));
  }
}

}  // namespace halfbyte::ops
