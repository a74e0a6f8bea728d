#include "cache/page_pool.h"

#include <algorithm>

namespace halfbyte::cache {

PagePool::PagePool(Device device, std::size_t page_bytes, std::int64_t max_pages)
    : device_(device),
      page_bytes_(page_bytes),
      max_pages_(std::min(max_pages, kMostPages)),
      memory_(device) {}

std::int64_t PagePool::pages_in(std::size_t bytes) const {
  return static_cast<std::int64_t>(std::min<std::size_t>(bytes / page_bytes_, max_pages_));
}

std::int64_t PagePool::addressable_pages() const { return pages_in(memory_.reserved_bytes()); }

void PagePool::grow(std::int64_t pages, Stream stream) {
  memory_.grow(pages * page_bytes_, stream);
  const std::int64_t before = this->pages();
  const std::int64_t after = pages_in(memory_.bytes());
  free_.reserve(after);
  owners_.resize(after);
  // Pages that have been used come first, since on the CPU the others take no memory yet.
  free_.insert(free_.begin(), after - before, 0);
  for (std::int64_t i = 0; i < after - before; ++i) free_[i] = static_cast<std::int32_t>(after - 1 - i);
}

std::int32_t PagePool::take() {
  const std::int32_t page = free_.back();
  free_.pop_back();
  owners_[page] = 1;
  return page;
}

void PagePool::release(std::int32_t page) {
  if (--owners_[page] == 0) free_.push_back(page);
}

void PagePool::copy(const PageCopy& pages, Stream stream) const {
  Runtime::of(device_).copy(address(pages.to), address(pages.from), page_bytes_, stream);
}

}  // namespace halfbyte::cache
