// The cache: pages that sequences take and give back, in one allocation that grows on demand.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "halfbyte/device.h"

namespace halfbyte::cache {

/// A sequence's state lies in pages. The cache is an array [planes, pages, plane_bytes], and a page is one
/// index along the middle axis. A model whose state has a fixed size has pages longer than any sequence.
struct PageFormat {
  std::int64_t tokens = 0;
  std::int64_t planes = 0;
  std::size_t plane_bytes = 0;

  std::size_t bytes() const { return planes * plane_bytes; }
};

class PagePool {
 public:
  /// `max_tokens` is a limit on the whole pool; 0 means none.
  PagePool(Device device, const PageFormat& format, std::int64_t max_tokens);

  std::int64_t pages_for(std::int64_t tokens) const;

  /// Grows until `wanted` pages are free, or as far as the limit and the memory allow. Unless `needed` pages
  /// would then be free, it does not grow at all. Pages keep their numbers and contents, but may move.
  void make_room(std::int64_t needed, std::int64_t wanted);

  /// `count` must be at most `free_pages()`.
  std::vector<std::int32_t> take(std::int64_t count);
  void give_back(std::vector<std::int32_t>& pages);

  /// Frees the memory, if no page is in use.
  void release_if_idle();

  void* data() const { return memory_.get(); }
  std::int64_t pages() const { return pages_; }
  std::int64_t free_pages() const { return std::ssize(free_); }
  std::size_t bytes() const { return pages_ * format_.bytes(); }

 private:
  void grow(std::int64_t pages);

  Device device_;
  PageFormat format_;
  std::int64_t max_pages_;
  std::shared_ptr<void> memory_;
  std::int64_t pages_ = 0;
  std::vector<std::int32_t> free_;
};

}  // namespace halfbyte::cache
