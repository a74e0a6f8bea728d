#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "bench/native/gemm_check.h"
#include "core/floats.h"
#include "core/runtime.h"
#include "device/cpu/threads.h"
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

  /// Floats whose element i is `value(i)`.
  template <class Value>
  TensorView generate(Device device, DType dtype, std::initializer_list<std::int64_t> shape,
                      const Value& value) {
    Tensors temporary;
    const TensorView host = temporary.empty(Device::cpu(), dtype, shape);
    cpu::parallel_for(host.elements(), 16, [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t i = begin; i < end; ++i) store_float(host.data, dtype, i, value(i));
    });
    return copy_to(device, host);
  }

  /// Bell-shaped numbers, from a new seed at each call.
  TensorView random(Device device, DType dtype, std::initializer_list<std::int64_t> shape, float mean = 0,
                    float deviation = 1) {
    const std::uint64_t seed = ++seed_;
    return generate(device, dtype, shape,
                    [&](std::int64_t i) { return mean + deviation * random_bell(seed, i); });
  }

  Workspace workspace(Device device, std::size_t size) {
    return {empty(device, DType::uint8, {static_cast<std::int64_t>(size)}).data, size};
  }

  TensorView integers(Device device, const std::vector<std::int32_t>& values) {
    return copy_to(device, TensorView(values.data(), DType::int32, {std::ssize(values)}));
  }

  static std::size_t bytes(const TensorView& tensor) { return tensor.elements() * size_of(tensor.dtype); }

 private:
  static constexpr std::size_t kLeast = 1;
  std::vector<std::shared_ptr<void>> memory_;
  std::uint64_t seed_ = 0;
};

}  // namespace halfbyte::bench
