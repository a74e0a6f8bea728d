// Which pages hold each sequence. Sequences share pages until one of them writes.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace halfbyte::ops {

/// Host bookkeeping only. The arguments have been checked.
class PageBook {
 public:
  using Integers = std::span<const std::int32_t>;

  /// A page that `extend` handed out, and the shared one whose contents it must be given, if any.
  struct NewPage {
    static constexpr std::int32_t kNone = -1;
    std::int32_t page = 0;
    std::int32_t source = kNone;
  };

  explicit PageBook(int sequences) : lengths_(sequences), tables_(sequences) {}

  const std::vector<std::int32_t>& lengths() const { return lengths_; }
  const std::vector<std::int32_t>& pages_of(std::size_t sequence) const { return tables_[sequence]; }
  std::int64_t pages() const { return std::ssize(owners_); }

  /// The pages that would be in use after `extend(counts)`.
  std::int64_t pages_after(Integers counts) const;

  /// Adds free pages until there are `pages` in all.
  void grow(std::int64_t pages);

  /// There must be `pages_after(counts)` pages.
  std::vector<NewPage> extend(Integers counts);

  void select(Integers indices);
  void crop(Integers lengths);

 private:
  bool writes_to_last_page(std::size_t sequence, std::int32_t count) const;
  std::int32_t take();
  void release(std::int32_t page);

  std::vector<std::int32_t> lengths_;
  std::vector<std::vector<std::int32_t>> tables_;
  std::vector<std::int32_t> owners_;  ///< For each page, how many sequences hold it.
  std::vector<std::int32_t> free_;
};

}  // namespace halfbyte::ops
