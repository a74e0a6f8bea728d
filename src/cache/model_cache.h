// The pages of every kind that a model's sequences hold, and the prefixes that they leave.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "cache/cache_format.h"
#include "cache/prefix_cache.h"

namespace halfbyte::cache {

/// One sequence's. Windowed pages have the places of the whole ones, with `kNoPage` for those that are given
/// back.
struct Holdings {
  ByKind<std::vector<std::int32_t>> pages;
  bool is_long = false;  ///< As `CacheFormat::is_long` said when it began.

  bool empty() const { return pages[kWhole].empty() && pages[kState].empty(); }
};

using Copies = ByKind<std::vector<PageCopy>>;

/// A prefix can be used only where every kind has it. Whole pages and states each have an index. A windowed
/// page is listed as the companion of the whole page with its tokens, and is forgotten with that or before
/// it. So a model whose layers all have windows still has whole pages, which hold nothing.
class ModelCache {
 public:
  struct Hit {
    ByKind<PrefixCache::Hit> parts;
    std::int64_t tokens = 0;
    std::int64_t common = 0;  ///< As in PrefixCache.
    bool is_long = false;
  };

  ModelCache(Device device, const CacheFormat& format, const ByKind<CacheLimits>& limits, Stream stream = {});
  ModelCache(const ModelCache&) = delete;
  ModelCache& operator=(const ModelCache&) = delete;
  ~ModelCache() = default;

  Hit find(Tokens tokens, bool is_long = false) const;

  /// Gives a sequence that holds nothing the pages for `length` tokens, which begin with the hit; but
  /// windowed ones only up to `reach`. Returns false, having given none, if there is no room.
  bool begin(const Hit& hit, std::int64_t length, std::int64_t reach, Holdings& holdings, Copies& copies);

  /// Adds pages for as long as there is room, and returns whether they then hold `length` tokens.
  bool extend(Holdings& holdings, std::int64_t length, bool alone = false);
  std::int64_t capacity(const Holdings& holdings) const;

  /// Gives back the windowed pages that tokens from `position` on do not see.
  void slide(Holdings& holdings, std::int64_t position);

  /// As in PrefixCache, for the keys and values.
  void publish(Tokens tokens, Holdings& holdings, std::int64_t first);

  /// Lists a copy of the state after `tokens`, if there is room for one.
  void snapshot(Tokens tokens, const Holdings& holdings, Copies& copies);

  /// Gives up a sequence's pages. Unless `tokens` is empty it lists them first, from position `first` on.
  void release(Tokens tokens, Holdings& holdings, std::int64_t first);

  /// Whether `count` pages of every kind are free, or could be made so.
  bool make_room(std::int64_t count);

  void forget_all();

  /// Pools never shrink, so one kind may have taken the memory that another now needs.
  bool has_rival_pools() const;

  /// Frees all memory. No sequence may hold any.
  void clear();

  const CacheFormat& format() const { return format_; }

  /// For a kind that the format has.
  const PagePool& pool(PageKind kind) const { return caches_[kind]->pool(); }

  struct Counts {
    std::int64_t pages = 0;
    std::int64_t held = 0;
    std::int64_t idle = 0;
    std::size_t bytes = 0;
  };
  Counts counts() const;

 private:
  /// Cuts a hit of whole pages back to where the windowed ones are there too, and returns those.
  PrefixCache::Hit find_windowed(PrefixCache::Hit& whole) const;

  Device device_;
  CacheFormat format_;
  ByKind<CacheLimits> limits_;
  Stream stream_;
  ByKind<std::unique_ptr<PrefixCache>> caches_;
};

}  // namespace halfbyte::cache
