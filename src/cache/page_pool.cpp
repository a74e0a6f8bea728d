#include "cache/page_pool.h"

#include <algorithm>
#include <limits>

#include "core/arithmetic.h"
#include "core/runtime.h"
#include "halfbyte/error.h"

namespace halfbyte::cache {

PagePool::PagePool(Device device, const PageFormat& format, std::int64_t max_tokens)
    : device_(device), format_(format), max_pages_(std::numeric_limits<std::int32_t>::max()) {
  if (max_tokens > 0) max_pages_ = std::min(max_pages_, (max_tokens - 1) / format.tokens + 1);
}

std::int64_t PagePool::pages_for(std::int64_t tokens) const { return ceil_div(tokens, format_.tokens); }

void PagePool::make_room(std::int64_t needed, std::int64_t wanted) {
  const std::int64_t used = pages_ - free_pages();
  if (wanted <= free_pages() || pages_ == max_pages_) return;
  release_if_idle();  // Then the old and the new memory need not fit side by side.

  // A pool in use is copied when it grows, so it grows by at least a quarter. A fifth of the free memory is
  // left for the buffers of the steps, unless the first request needs it.
  const auto fitting = static_cast<std::int64_t>(Runtime::of(device_).free_bytes() / format_.bytes());
  const std::int64_t modest = std::min(std::max(used + wanted, pages_ + pages_ / 4), fitting - fitting / 5);
  const std::int64_t pages = std::min({std::max(modest, used + needed), fitting, max_pages_});
  if (pages <= pages_ || pages < used + needed) return;
  try {
    grow(pages);
  } catch (const OutOfMemoryError&) {
    // The free memory was only an estimate. The caller sees that there is no room.
    if (wanted > needed) make_room(needed, needed);
  }
}

void PagePool::grow(std::int64_t pages) {
  Runtime& runtime = Runtime::of(device_);
  std::shared_ptr<void> memory = runtime.allocate(pages * format_.bytes());
  free_.reserve(pages);
  const std::size_t old_plane_bytes = pages_ * format_.plane_bytes;
  for (std::int64_t plane = 0; pages_ > 0 && plane < format_.planes; ++plane) {
    runtime.copy_now(static_cast<char*>(memory.get()) + plane * pages * format_.plane_bytes,
                     static_cast<char*>(memory_.get()) + plane * old_plane_bytes, old_plane_bytes);
  }
  for (std::int64_t page = pages; page-- > pages_;) free_.push_back(static_cast<std::int32_t>(page));
  memory_ = std::move(memory);
  pages_ = pages;
}

std::vector<std::int32_t> PagePool::take(std::int64_t count) {
  std::vector<std::int32_t> pages(free_.rbegin(), free_.rbegin() + count);
  free_.resize(free_.size() - count);
  return pages;
}

void PagePool::give_back(std::vector<std::int32_t>& pages) {
  free_.insert(free_.end(), pages.rbegin(), pages.rend());
  pages.clear();
}

void PagePool::release_if_idle() {
  if (free_pages() < pages_) return;
  memory_.reset();
  free_.clear();
  pages_ = 0;
}

}  // namespace halfbyte::cache
