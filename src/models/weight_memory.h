#pragma once

#include <memory>
#include <span>
#include <vector>

#include "core/runtime.h"

namespace halfbyte::models {

/// Owns those of a network's weights that are plain tensors, such as norms.
struct WeightMemory {
  /// Copies a contiguous host tensor to the device.
  TensorView upload(const TensorView& tensor, Device device) {
    Runtime& runtime = Runtime::of(device);
    const std::size_t size = tensor.elements() * size_of(tensor.dtype);
    void* data = allocations.emplace_back(runtime.allocate(size)).get();
    runtime.copy_now(data, tensor.data, size);
    bytes += size;
    return {data, tensor.dtype, std::span(tensor.shape).first(tensor.rank), device};
  }

  TensorView upload(const std::vector<float>& values, Device device) {
    return upload({values.data(), DType::float32, {std::ssize(values)}}, device);
  }

  std::vector<std::shared_ptr<void>> allocations;
  std::size_t bytes = 0;  ///< Of all the network's weights: the loader adds those of its layers.
};

}  // namespace halfbyte::models
