// Memory of one piece that grows, and keeps its contents.
#pragma once

#include <cstddef>
#include <memory>

#include "core/runtime.h"

namespace halfbyte {

/// A large region is a `Mapping`, so it can come to fill the device. A GPU maps 2 MiB at a time, which would
/// dwarf a small one, so that is an ordinary allocation which is replaced.
class Region {
 public:
  static constexpr std::size_t kLeastMappedBytes = std::size_t{32} << 20;

  explicit Region(Device device) : runtime_(&Runtime::of(device)) {}

  /// To at least `bytes`. A region that is still small is copied on `stream`, and the device is waited for.
  /// Throws OutOfMemoryError, and has then not changed.
  void grow(std::size_t bytes, Stream stream);

  void* data() const { return mapping_ ? mapping_->data() : small_.get(); }
  std::size_t bytes() const { return mapping_ ? mapping_->bytes() : small_bytes_; }

  /// The addresses from `data()` on that no other memory has. On a GPU, it changes only when `data()` does.
  std::size_t reserved_bytes() const { return mapping_ ? mapping_->reserved_bytes() : small_bytes_; }

 private:
  Runtime* runtime_;
  std::shared_ptr<void> small_;
  std::size_t small_bytes_ = 0;
  std::unique_ptr<Mapping> mapping_;
};

}  // namespace halfbyte
