#include "cache/model_cache.h"

#include <algorithm>
#include <utility>

namespace halfbyte::cache {
namespace {

std::int32_t root(bool is_long) { return is_long ? kNoPage - 1 : kNoPage; }

}  // namespace

ModelCache::ModelCache(Device device, const CacheFormat& format, const ByKind<CacheLimits>& limits,
                       Stream stream)
    : device_(device), format_(format), limits_(limits), stream_(stream) {
  clear();
}

void ModelCache::clear() {
  for (const PageKind kind : kPageKinds) {
    if (!format_.has(kind) && (kind != kWhole || !format_.has(kWindowed))) continue;
    const PageFormat page{kind == kState ? PageFormat::kState : format_.page_tokens,
                          std::max<std::size_t>(format_.bytes[kind], 1)};
    caches_[kind] = std::make_unique<PrefixCache>(device_, page, limits_[kind], stream_);
  }
  if (caches_[kWindowed])
    caches_[kWhole]->on_forget = [this](std::int32_t page) { caches_[kWindowed]->detach(page); };
}

PrefixCache::Hit ModelCache::find_windowed(PrefixCache::Hit& whole) const {
  std::vector<std::int32_t> pages = whole.full_pages;
  if (whole.source != kNoPage) pages.push_back(whole.source);
  for (std::int32_t& page : pages) page = caches_[kWindowed]->companion(page);
  for (std::int64_t i = std::ssize(pages) - 1; i >= format_.first_windowed(whole.tokens); --i) {
    if (pages[i] != kNoPage) continue;
    whole.full_pages.resize(i);
    whole.source = kNoPage;
    whole.tokens = i * format_.page_tokens;
  }
  const auto end = pages.begin() + std::ssize(whole.full_pages);
  return {.full_pages = {pages.begin() + format_.first_windowed(whole.tokens), end},
          .source = whole.source == kNoPage ? kNoPage : *end};
}

ModelCache::Hit ModelCache::find(Tokens tokens, bool is_long) const {
  Hit hit{.tokens = std::ssize(tokens), .is_long = is_long};
  for (bool agreed = false; !agreed;) {
    const std::int64_t wanted = hit.tokens;
    for (const PageKind kind : {kState, kWhole}) {
      if (!caches_[kind]) continue;
      PrefixCache::Hit& part = hit.parts[kind] = caches_[kind]->find(tokens.first(hit.tokens), root(is_long));
      hit.common = std::max(hit.common, part.common);
      if (kind == kWhole && caches_[kWindowed]) hit.parts[kWindowed] = find_windowed(part);
      hit.tokens = part.tokens;
    }
    agreed = hit.tokens == wanted || !caches_[kState] || hit.tokens == hit.parts[kState].tokens;
  }
  return hit;
}

bool ModelCache::begin(const Hit& hit, std::int64_t length, std::int64_t reach, Holdings& holdings,
                       Copies& copies) {
  const std::int64_t skipped = caches_[kWindowed] ? format_.first_windowed(hit.tokens) : 0;
  const ByKind<std::int64_t> counts{format_.pages_for(length),
                                    format_.pages_for(std::min(length, reach)) - skipped, 1};
  Copies own;
  // Making room for whole pages may forget windowed ones, so the hit's are held before that.
  for (const PageKind kind : {kWindowed, kWhole, kState}) {
    if (!caches_[kind] ||
        caches_[kind]->begin(hit.parts[kind], counts[kind], holdings.pages[kind], own[kind]))
      continue;
    release({}, holdings, 0);
    return false;
  }
  for (const PageKind kind : kPageKinds) {
    if (format_.has(kind)) copies[kind].insert(copies[kind].end(), own[kind].begin(), own[kind].end());
  }
  holdings.pages[kWindowed].insert(holdings.pages[kWindowed].begin(), skipped, kNoPage);
  holdings.is_long = hit.is_long;
  return true;
}

bool ModelCache::extend(Holdings& holdings, std::int64_t length, bool alone) {
  for (const PageKind kind : {kWhole, kWindowed}) {
    while (caches_[kind] && std::ssize(holdings.pages[kind]) < format_.pages_for(length)) {
      if (!caches_[kind]->make_room(1, alone)) return false;
      holdings.pages[kind].push_back(caches_[kind]->take());
    }
  }
  return true;
}

std::int64_t ModelCache::capacity(const Holdings& holdings) const {
  if (!caches_[kWhole]) return PageFormat::kState;
  return std::ssize(holdings.pages[caches_[kWindowed] ? kWindowed : kWhole]) * format_.page_tokens;
}

void ModelCache::slide(Holdings& holdings, std::int64_t position) {
  if (!caches_[kWindowed]) return;
  std::vector<std::int32_t>& pages = holdings.pages[kWindowed];
  const std::int64_t end = format_.first_windowed(position);
  std::int64_t first = end;
  while (first > 0 && pages[first - 1] != kNoPage) --first;
  for (; first < end; ++first) caches_[kWindowed]->release(std::exchange(pages[first], kNoPage));
}

void ModelCache::publish(Tokens tokens, Holdings& holdings, std::int64_t first) {
  if (!caches_[kWhole]) return;
  std::vector<std::int32_t>& whole = holdings.pages[kWhole];
  caches_[kWhole]->publish(tokens, whole, first, root(holdings.is_long));
  if (!caches_[kWindowed]) return;
  for (std::int64_t i = first / format_.page_tokens; i < format_.pages_for(std::ssize(tokens)); ++i) {
    const std::int32_t page = holdings.pages[kWindowed][i];
    if (page != kNoPage && caches_[kWhole]->lists(whole[i])) caches_[kWindowed]->attach(whole[i], page);
  }
}

void ModelCache::snapshot(Tokens tokens, const Holdings& holdings, Copies& copies) {
  PrefixCache& states = *caches_[kState];
  if (!states.make_room(1)) return;
  std::vector<std::int32_t> copy{states.take()};
  copies[kState].push_back({copy[0], holdings.pages[kState][0]});
  states.publish(tokens, copy, 0, root(holdings.is_long));
  states.release(copy);
}

void ModelCache::release(Tokens tokens, Holdings& holdings, std::int64_t first) {
  if (!tokens.empty()) {
    publish(tokens, holdings, first);
    if (caches_[kState]) caches_[kState]->publish(tokens, holdings.pages[kState], 0, root(holdings.is_long));
  }
  for (const PageKind kind : kPageKinds) {
    if (caches_[kind]) caches_[kind]->release(holdings.pages[kind]);
  }
}

bool ModelCache::make_room(std::int64_t count) {
  return std::ranges::all_of(
      kPageKinds, [&](PageKind kind) { return !format_.has(kind) || caches_[kind]->make_room(count); });
}

void ModelCache::forget_all() {
  for (const auto& cache : caches_) {
    if (cache) cache->forget_all();
  }
}

bool ModelCache::has_rival_pools() const {
  return std::ranges::count_if(kPageKinds, [&](PageKind kind) { return format_.has(kind); }) > 1;
}

ModelCache::Counts ModelCache::counts() const {
  Counts counts;
  for (const PageKind kind : kPageKinds) {
    if (!format_.has(kind)) continue;
    counts.pages += pool(kind).pages();
    counts.held += caches_[kind]->held_pages();
    counts.idle += caches_[kind]->idle_pages();
    counts.bytes += pool(kind).bytes();
  }
  return counts;
}

}  // namespace halfbyte::cache
