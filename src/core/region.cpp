#include "core/region.h"

#include <utility>

namespace halfbyte {

void Region::grow(std::size_t bytes, Stream stream) {
  if (bytes <= this->bytes()) return;
  if (mapping_) return mapping_->grow(bytes);
  std::shared_ptr<void> small;
  std::unique_ptr<Mapping> mapping;
  if (bytes < kLeastMappedBytes) {
    small = runtime_->allocate(bytes);
  } else {
    mapping = runtime_->create_mapping();
    mapping->grow(bytes);
  }
  if (small_) runtime_->copy(mapping ? mapping->data() : small.get(), small_.get(), small_bytes_, stream);
  small_ = std::move(small);  // Dropping the old memory waits for the copy.
  small_bytes_ = bytes;
  mapping_ = std::move(mapping);
}

}  // namespace halfbyte
