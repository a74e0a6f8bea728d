// Finds the pages that hold the start of a sequence.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <span>
#include <unordered_map>
#include <vector>

#include "cache/page_pool.h"

namespace halfbyte::cache {

using Tokens = std::span<const std::int32_t>;

/// How many tokens both begin with.
inline std::int64_t common_tokens(Tokens a, Tokens b) { return std::ranges::mismatch(a, b).in1 - a.begin(); }

/// A tree of pages. Each is listed by its own tokens, under the full page before it. The tokens themselves
/// are compared, so that no collision of hashes can hand one user another's context.
class PrefixIndex {
 public:
  struct Entry {
    std::int32_t page = kNoPage;
    std::int64_t tokens = 0;  ///< All that the page holds.
    std::int64_t common = 0;  ///< How many of those the query begins with.
  };

  // `parent` is a listed page, or a negative root at the start of a sequence.

  /// The entry that has the most tokens in common with `tokens`, if any has one.
  Entry nearest(std::int32_t parent, Tokens tokens) const;

  /// The longest entry that `tokens` begins with, if there is one.
  Entry longest_prefix(std::int32_t parent, Tokens tokens) const;

  /// Neither the page nor these tokens are listed yet.
  void insert(std::int32_t parent, Tokens tokens, std::int32_t page);

  /// No page is listed under this one.
  void erase(std::int32_t page);

  bool contains(std::int32_t page) const { return places_.contains(page); }
  std::vector<std::int32_t> pages() const;

 private:
  struct Key {
    std::int32_t parent;
    std::vector<std::int32_t> tokens;
  };
  struct Query {
    std::int32_t parent;
    Tokens tokens;
  };
  struct Order {
    using is_transparent = void;  // NOLINT(readability-identifier-naming): the standard's name.

    template <class A, class B>
    bool operator()(const A& a, const B& b) const {
      if (a.parent != b.parent) return a.parent < b.parent;
      return std::ranges::lexicographical_compare(a.tokens, b.tokens);
    }
  };
  using Entries = std::map<Key, std::int32_t, Order>;

  Entry compare(Entries::const_iterator entry, const Query& query) const;

  Entries entries_;
  std::unordered_map<std::int32_t, Entries::const_iterator> places_;
};

}  // namespace halfbyte::cache
