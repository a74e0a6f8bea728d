#include "cache/prefix_cache.h"

#include <algorithm>
#include <array>
#include <utility>

#include "halfbyte/error.h"

namespace halfbyte::cache {
namespace {

/// What a companion is listed by.
constexpr std::array<std::int32_t, 1> kCompanion{};

}  // namespace

PrefixCache::PrefixCache(Device device, const PageFormat& format, const CacheLimits& limits, Stream stream)
    : format_(format), limits_(limits), stream_(stream), pool_(device, format.bytes, limits.max_pages) {}

PrefixCache::Hit PrefixCache::find(Tokens tokens, std::int32_t root) const {
  if (format_.is_state()) {
    const PrefixIndex::Entry state = index_.longest_prefix(root, tokens);
    return {.source = state.page, .tokens = state.tokens, .common = index_.nearest(root, tokens).common};
  }
  Hit hit;
  for (std::int32_t parent = root;;) {
    const PrefixIndex::Entry entry = index_.nearest(parent, tokens.subspan(hit.tokens));
    hit.common = hit.tokens += entry.common;
    if (entry.common < format_.tokens) {
      hit.source = entry.page;
      return hit;
    }
    hit.full_pages.push_back(parent = entry.page);
  }
}

bool PrefixCache::begin(const Hit& hit, std::int64_t count, std::vector<std::int32_t>& pages,
                        std::vector<PageCopy>& copies) {
  const bool alone = held_pages() == 0;
  pages = hit.full_pages;
  for (const std::int32_t page : pages) hold(page);
  if (hit.source != kNoPage) {
    hold(hit.source);  // That makes it the youngest.
    release(hit.source);
  }
  if (!make_room(count - std::ssize(pages), alone)) {
    release(pages);
    return false;
  }
  while (std::ssize(pages) < count) pages.push_back(take());
  // The source may just have been forgotten, but nothing has written to it yet.
  if (hit.source != kNoPage && hit.source != pages[hit.full_pages.size()]) {
    copies.push_back({pages[hit.full_pages.size()], hit.source});
  }
  return true;
}

bool PrefixCache::make_room(std::int64_t count, bool alone) {
  const auto missing = [&] { return count - pool_.free_pages(); };
  while (missing() > 0 && idle_pages() > limits_.max_idle_pages) forget(idle_.front());
  if (missing() > 0) grow(missing() - idle_pages(), missing(), alone);
  if (missing() > idle_pages()) return false;
  while (missing() > 0) forget(idle_.front());
  return true;
}

/// By `wanted` pages, or by as many as fit; but not at all if that is fewer than `least`.
void PrefixCache::grow(std::int64_t least, std::int64_t wanted, bool alone) {
  const std::int64_t allowed = pool_.max_pages() - pool_.pages();
  if (allowed < std::max<std::int64_t>(least, 1)) return;
  const std::size_t free = Runtime::of(pool_.device()).free_bytes();
  const auto fitting = [&](std::size_t spare) {
    return std::min(static_cast<std::int64_t>((free - std::min(free, spare)) / format_.bytes), allowed);
  };
  // A quarter more keeps the growths few.
  std::int64_t added = std::min(std::max(wanted, pool_.pages() / 4), fitting(limits_.spare_bytes));
  if (alone && added < least) added = std::min(least, fitting(0));
  // The free memory is only an estimate.
  for (; added >= std::max<std::int64_t>(least, 1); added = added > least ? std::max(added / 2, least) : 0) {
    try {
      return pool_.grow(pool_.pages() + added, stream_);
    } catch (const OutOfMemoryError&) {
      continue;
    }
  }
}

void PrefixCache::publish(Tokens tokens, std::vector<std::int32_t>& pages, std::int64_t first,
                          std::int32_t root) {
  for (std::int64_t i = first / format_.tokens; i < format_.pages_for(std::ssize(tokens)); ++i) {
    const std::int32_t parent = i == 0 ? root : pages[i - 1];
    if (i > 0 && !index_.contains(parent)) return;
    const Tokens rest = tokens.subspan(i * format_.tokens);
    const Tokens own = rest.first(std::min(std::ssize(rest), format_.tokens));
    const PrefixIndex::Entry nearest = index_.nearest(parent, own);
    if (nearest.common == format_.tokens) {
      hold(nearest.page);
      release(std::exchange(pages[i], nearest.page));
    }
    // Any start of a page of keys and values can be used, so of two entries only the longer is kept.
    if (nearest.common == std::ssize(own) && (!format_.is_state() || nearest.tokens == nearest.common))
      continue;
    if (!format_.is_state()) {
      if (const std::int32_t shorter = index_.longest_prefix(parent, own).page; shorter != kNoPage)
        forget(shorter);
    }
    index_.insert(parent, own, pages[i]);
    pool_.share(pages[i]);
  }
}

void PrefixCache::attach(std::int32_t other, std::int32_t page) {
  if (companion(other) != kNoPage) return;
  if (lists(page)) forget(page);
  index_.insert(other, kCompanion, page);
  pool_.share(page);
}

void PrefixCache::detach(std::int32_t other) {
  if (const std::int32_t page = companion(other); page != kNoPage) forget(page);
}

std::int32_t PrefixCache::companion(std::int32_t other) const {
  return index_.nearest(other, kCompanion).page;
}

void PrefixCache::release(std::vector<std::int32_t>& pages) {
  for (; !pages.empty(); pages.pop_back()) release(pages.back());
}

void PrefixCache::forget_all() {
  for (const std::int32_t page : index_.pages()) forget(page);
}

void PrefixCache::hold(std::int32_t page) {
  leave_idle(page);
  pool_.share(page);
}

void PrefixCache::release(std::int32_t page) {
  if (page == kNoPage) return;
  pool_.release(page);
  if (pool_.owners(page) == 1 && index_.contains(page)) idle_places_[page] = idle_.insert(idle_.end(), page);
}

void PrefixCache::forget(std::int32_t page) {
  leave_idle(page);
  index_.erase(page);
  if (on_forget) on_forget(page);
  pool_.release(page);
}

void PrefixCache::leave_idle(std::int32_t page) {
  if (const auto place = idle_places_.extract(page)) idle_.erase(place.mapped());
}

}  // namespace halfbyte::cache
