// Memory that follows the largest step so far.
#pragma once

#include <bit>
#include <cstddef>
#include <memory>

#include "core/runtime.h"

namespace halfbyte::engine {

class Buffer {
 public:
  using Allocate = std::shared_ptr<void> (Runtime::*)(std::size_t);

  explicit Buffer(Runtime& runtime, Allocate allocate = &Runtime::allocate)
      : runtime_(&runtime), allocate_(allocate) {}

  /// Returns whether it has moved, which loses its contents and waits for the device. If it throws, nothing
  /// has changed.
  bool fit(std::size_t bytes) {
    if (bytes <= bytes_) return false;
    memory_ = (runtime_->*allocate_)(bytes);
    bytes_ = bytes;
    return true;
  }

  void* data() const { return memory_.get(); }
  std::size_t bytes() const { return bytes_; }

 private:
  Runtime* runtime_;
  Allocate allocate_;
  std::shared_ptr<void> memory_;
  std::size_t bytes_ = 0;
};

/// Sizes go up in powers of two, so that a buffer seldom moves.
template <class Integer>
Integer rounded_size(Integer size) {
  return static_cast<Integer>(std::bit_ceil(static_cast<std::size_t>(size)));
}

}  // namespace halfbyte::engine
