// Float32 matrices on the host, and their products on either device.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "device/cpu/threads.h"
#include "ops/gemm/linear.h"

namespace halfbyte::quantize {

using cpu::for_each_row;

/// Long work calls this often, on the thread that began it. It may throw, to end the work.
using Poll = std::function<void()>;

class FloatMatrix {
 public:
  FloatMatrix() = default;

  /// All zeros.
  FloatMatrix(std::int64_t rows, std::int64_t columns)
      : rows_(rows), columns_(columns), values_(rows * columns) {}

  /// A copy of a host matrix of any float type, with contiguous rows.
  explicit FloatMatrix(const TensorView& source);

  std::int64_t rows() const { return rows_; }
  std::int64_t columns() const { return columns_; }

  std::span<float> operator[](std::int64_t row) {
    return std::span(values_).subspan(row * columns_, columns_);
  }
  std::span<const float> operator[](std::int64_t row) const {
    return std::span(values_).subspan(row * columns_, columns_);
  }

  TensorView view() const { return {values_.data(), DType::float32, {rows_, columns_}}; }
  std::vector<float> diagonal() const;
  bool is_finite() const;

 private:
  std::int64_t rows_ = 0;
  std::int64_t columns_ = 0;
  std::vector<float> values_;
};

float dot(const float* a, const float* b, std::int64_t count);

/// `source` is a float32 host matrix with contiguous rows.
FloatMatrix transpose(const TensorView& source);

/// The weights, with their inputs in the original order. The matrix has no offsets and no padding columns.
FloatMatrix dequantize(const QuantizedMatrix& matrix);

/// What a device computes in: float32 on the CPU, and on a GPU bfloat16, which has the same range.
DType working_dtype(Device device);

/// A contiguous tensor on a device, with the memory that it lies in.
struct DeviceArray {
  DeviceArray() = default;
  DeviceArray(std::initializer_list<std::int64_t> shape, DType dtype, Device device);

  /// From and to a host tensor with this one's shape and contiguous rows. Floats are converted.
  void upload(const TensorView& from) const;
  void download(const TensorView& to) const;

  TensorView view;
  std::shared_ptr<void> memory;
};

/// y = x * W^T + bias for float32 host matrices, by the dense linear layer of a device. Sums are float32.
class DenseGemm {
 public:
  DenseGemm(const TensorView& weight, Device device, std::span<const float> bias = {});

  /// Of the epilogue it takes swiglu, or y itself as the residual.
  void run(const TensorView& x, const TensorView& y, const Epilogue& epilogue = {},
           const Poll& poll = {}) const;

  /// y += x * W^T + bias
  void add(const TensorView& x, const TensorView& y, const Poll& poll = {}) const {
    run(x, y, {.residual = y}, poll);
  }

 private:
  void run_on_gpu(const TensorView& x, const TensorView& y, const Epilogue& epilogue) const;

  ops::LinearPtr layer_;
};

}  // namespace halfbyte::quantize
