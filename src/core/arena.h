// Cuts tensors out of one allocation.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>

#include "core/arithmetic.h"
#include "halfbyte/tensor.h"

namespace halfbyte {

/// Without memory it only counts, so the code that lays out a buffer also gives its size.
class Arena {
 public:
  static constexpr std::size_t kAlignmentBytes = 256;

  Arena() = default;
  Arena(void* memory, Device device) : memory_(static_cast<char*>(memory)), device_(device) {}

  void* take(std::size_t bytes) {
    void* data = memory_ == nullptr ? nullptr : memory_ + used_bytes_;
    used_bytes_ += round_up(bytes, kAlignmentBytes);
    return data;
  }

  TensorView take(DType dtype, std::initializer_list<std::int64_t> shape) {
    TensorView tensor(nullptr, dtype, shape, device_);
    tensor.data = take(tensor.elements() * size_of(dtype));
    return tensor;
  }

  std::size_t used_bytes() const { return used_bytes_; }

 private:
  char* memory_ = nullptr;
  Device device_;
  std::size_t used_bytes_ = 0;
};

}  // namespace halfbyte
