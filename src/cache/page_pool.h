// Pages of one size with reference counts, in one piece of memory that grows on demand.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>
#include <vector>

#include "core/region.h"

namespace halfbyte::cache {

inline constexpr std::int32_t kNoPage = -1;

/// The contents that one page must be given.
struct PageCopy {
  std::int32_t to = 0;
  std::int32_t from = 0;

  friend bool operator==(const PageCopy&, const PageCopy&) = default;
};

/// It never shrinks. Pages keep their numbers and contents when it grows, but `data()` may change.
class PagePool {
 public:
  static constexpr std::int64_t kMostPages = std::numeric_limits<std::int32_t>::max();

  PagePool(Device device, std::size_t page_bytes, std::int64_t max_pages = kMostPages);

  /// To at least `pages` in all, which is at most `max_pages()`. Throws OutOfMemoryError, and has then not
  /// changed. See `Region::grow` for the stream.
  void grow(std::int64_t pages, Stream stream);

  /// A free page, which then has one owner. There must be one.
  std::int32_t take();
  void share(std::int32_t page) { ++owners_[page]; }

  /// The page is free once its last owner has released it.
  void release(std::int32_t page);
  std::int32_t owners(std::int32_t page) const { return owners_[page]; }

  /// `take` hands them out from the end.
  std::span<const std::int32_t> free() const { return free_; }

  void copy(const PageCopy& pages, Stream stream) const;
  std::byte* address(std::int64_t page) const { return static_cast<std::byte*>(data()) + page * page_bytes_; }

  Device device() const { return device_; }
  void* data() const { return memory_.data(); }
  std::size_t bytes() const { return memory_.bytes(); }
  std::size_t page_bytes() const { return page_bytes_; }
  std::int64_t pages() const { return std::ssize(owners_); }
  std::int64_t free_pages() const { return std::ssize(free_); }
  std::int64_t max_pages() const { return max_pages_; }

  /// A bound on the page numbers for as long as `data()` stays, which a graph can keep.
  std::int64_t addressable_pages() const;

 private:
  std::int64_t pages_in(std::size_t bytes) const;

  Device device_;
  std::size_t page_bytes_;
  std::int64_t max_pages_;
  Region memory_;
  std::vector<std::int32_t> owners_;
  std::vector<std::int32_t> free_;
};

}  // namespace halfbyte::cache
