// The pages of a model's sequences, and of earlier ones for as long as there is room.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <list>
#include <unordered_map>
#include <vector>

#include "cache/page_pool.h"
#include "cache/prefix_index.h"

namespace halfbyte::cache {

struct PageFormat {
  /// For a recurrent model, whose one page is a sequence's state after however many tokens.
  static constexpr std::int64_t kState = std::numeric_limits<std::int32_t>::max();

  std::int64_t tokens = 0;
  std::size_t bytes = 0;  ///< Of all layers.

  bool is_state() const { return tokens == kState; }
  std::int64_t pages_for(std::int64_t length) const { return (length + tokens - 1) / tokens; }
};

struct CacheLimits {
  std::int64_t max_pages = PagePool::kMostPages;

  /// With more idle pages than this, the oldest is used again before the pool grows.
  std::int64_t max_idle_pages = PagePool::kMostPages;

  /// What the pool leaves of the device's free memory, unless a single sequence needs it.
  std::size_t spare_bytes = 0;
};

/// A page is free, or held by sequences, or idle: listed in the index, but held by none. Full pages are
/// shared. A page that is not full, or a state, is only ever copied. It touches no memory but to grow the
/// pool.
class PrefixCache {
 public:
  /// What is there for the start of a sequence.
  struct Hit {
    std::vector<std::int32_t> full_pages;
    std::int32_t source = kNoPage;  ///< The page that follows those is to begin as a copy of this one.
    std::int64_t tokens = 0;

    /// How far some listed sequence agrees. A state cannot be cut back to that.
    std::int64_t common = 0;
  };

  /// A small pool is moved on `stream` when it grows.
  PrefixCache(Device device, const PageFormat& format, const CacheLimits& limits, Stream stream = {});

  /// Sequences with different `roots`, which are negative, share nothing.
  Hit find(Tokens tokens, std::int32_t root = kNoPage) const;

  /// Gives a sequence that has no pages `count` of them, which begin with the hit. Returns false, with
  /// `pages` still empty, if there is no room. The copy that it adds must run before any page is written.
  bool begin(const Hit& hit, std::int64_t count, std::vector<std::int32_t>& pages,
             std::vector<PageCopy>& copies);

  /// Frees `count` pages, by growing or by forgetting idle ones. If it returns false, that many are not to be
  /// had. A sequence that is `alone` may have the spare memory.
  bool make_room(std::int64_t count, bool alone = false);
  std::int32_t take() { return pool_.take(); }

  /// Lists the pages that hold `tokens`, from the one that has position `first`. The work that fills them has
  /// been queued. A full page whose tokens are listed already is exchanged for the listed one.
  void publish(Tokens tokens, std::vector<std::int32_t>& pages, std::int64_t first,
               std::int32_t root = kNoPage);
  bool lists(std::int32_t page) const { return index_.contains(page); }

  // Pages can instead be listed as the companions of another cache's, by the numbers of those.
  void attach(std::int32_t other, std::int32_t page);
  void detach(std::int32_t other);
  std::int32_t companion(std::int32_t other) const;

  /// Is told of each page that is no longer listed.
  std::function<void(std::int32_t)> on_forget;

  /// Gives up a sequence's pages, and clears the list.
  void release(std::vector<std::int32_t>& pages);
  void release(std::int32_t page);

  /// Empties the index, for when some page may not hold what it says.
  void forget_all();

  const PageFormat& format() const { return format_; }
  const PagePool& pool() const { return pool_; }
  std::int64_t idle_pages() const { return std::ssize(idle_); }
  std::int64_t held_pages() const { return pool_.pages() - pool_.free_pages() - idle_pages(); }

 private:
  void grow(std::int64_t least, std::int64_t wanted, bool alone);
  void hold(std::int32_t page);
  void forget(std::int32_t page);
  void leave_idle(std::int32_t page);

  PageFormat format_;
  CacheLimits limits_;
  Stream stream_;
  PagePool pool_;
  PrefixIndex index_;  ///< It is an owner of each page that it lists.

  /// The oldest first. Whoever holds a page holds those before it, and releases them later; so the first is a
  /// leaf.
  std::list<std::int32_t> idle_;
  std::unordered_map<std::int32_t, std::list<std::int32_t>::iterator> idle_places_;
};

}  // namespace halfbyte::cache
