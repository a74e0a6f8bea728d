#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "core/runtime.h"
#include "halfbyte/tensor.h"

namespace halfbyte::bench {

/// Owns the memory behind the views that it hands out.
class Tensors {
 public:
  TensorView empty(Device device, DType dtype, std::initializer_list<std::int64_t> shape) {
    TensorView tensor(nullptr, dtype, shape, device);
    tensor.data = memory_.emplace_back(Runtime::of(device).allocate(std::max(bytes(tensor), kLeast))).get();
    return tensor;
  }

  /// `tensor` is contiguous, and one of the two devices is the CPU or both are the same.
  TensorView copy_to(Device device, const TensorView& tensor) {
    TensorView copy = tensor;
    copy.device = device;
    copy.data = empty(device, tensor.dtype, {tensor.elements()}).data;
    Runtime::of(device == Device::cpu() ? tensor.device : device)
        .copy_now(copy.data, tensor.data, bytes(copy));
    return copy;
  }

  TensorView integers(Device device, const std::vector<std::int32_t>& values) {
    return copy_to(device, TensorView(values.data(), DType::int32, {std::ssize(values)}));
  }

  static std::size_t bytes(const TensorView& tensor) { return tensor.elements() * size_of(tensor.dtype); }

 private:
  static constexpr std::size_t kLeast = 1;
  std::vector<std::shared_ptr<void>> memory_;
};

}  // namespace halfbyte::bench
