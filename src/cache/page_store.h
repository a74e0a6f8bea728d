// The memory of a KvCache's pages. A page is the keys of every head and then the values, in one piece.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "halfbyte/kv_cache.h"
#include "ops/attention/attention.h"

namespace halfbyte::ops {

class PageStore {
 public:
  /// Has no pages yet. `options` has been checked.
  explicit PageStore(const KvCacheOptions& options);

  std::size_t page_bytes() const;
  std::size_t bytes() const { return pages_ * page_bytes(); }

  /// Moves the pages to a larger allocation, and waits for the device. If it throws, nothing has changed.
  void grow(std::int64_t pages, Stream stream);

  void copy_page(std::int32_t to, std::int32_t from, Stream stream) const;
  void clear_page(std::int32_t page, Stream stream) const;

  /// These pages, in this order, on the host.
  PageStore download(std::span<const std::int32_t> pages, Stream stream) const;

  /// Sets the call's KV heads, head size and pages.
  void describe(AttentionCall& call) const;

 private:
  std::byte* address(std::int64_t page) const;

  Device device_;
  int heads_;
  PageLayout keys_;
  PageLayout values_;
  std::int64_t pages_ = 0;
  std::shared_ptr<void> memory_;
};

}  // namespace halfbyte::ops
