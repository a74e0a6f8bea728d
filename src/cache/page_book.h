// Which pages hold each sequence of a KvCache. Sequences share pages until one of them writes.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "cache/page_pool.h"

namespace halfbyte::ops {

/// Host bookkeeping only. The arguments have been checked.
class PageBook {
 public:
  using Integers = std::span<const std::int32_t>;

  PageBook(cache::PagePool& pool, int sequences) : pool_(pool), lengths_(sequences), tables_(sequences) {}

  const std::vector<std::int32_t>& lengths() const { return lengths_; }
  const std::vector<std::int32_t>& pages_of(std::size_t sequence) const { return tables_[sequence]; }

  /// The pages that would be in use after `extend(counts)`.
  std::int64_t pages_after(Integers counts) const;

  /// The pool must have `pages_after(counts)` pages. Returns those that it took, each with the shared page
  /// whose contents it must be given, or `kNoPage`.
  std::vector<cache::PageCopy> extend(Integers counts);

  /// Gives up the pages that the last `counts` tokens of each sequence do not see. Their places hold
  /// `kNoPage`.
  void slide(Integers counts, int window);

  /// Whether the pages that the token at `position` sees are still held.
  bool reaches(std::size_t sequence, std::int32_t position, int window) const;

  void select(Integers indices);
  void crop(Integers lengths);

 private:
  void release(std::int32_t page);
  bool writes_to_last_page(std::size_t sequence, std::int32_t count) const;

  cache::PagePool& pool_;
  std::vector<std::int32_t> lengths_;
  std::vector<std::vector<std::int32_t>> tables_;
};

}  // namespace halfbyte::ops
