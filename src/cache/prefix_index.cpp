#include "cache/prefix_index.h"

#include <iterator>

namespace halfbyte::cache {

PrefixIndex::Entry PrefixIndex::compare(Entries::const_iterator entry, const Query& query) const {
  if (entry == entries_.end() || entry->first.parent != query.parent) return {};
  const std::int64_t common = common_tokens(entry->first.tokens, query.tokens);
  return common == 0 ? Entry{} : Entry{entry->second, std::ssize(entry->first.tokens), common};
}

// In sorted order, the entry with the longest common prefix is a neighbour of the query.
PrefixIndex::Entry PrefixIndex::nearest(std::int32_t parent, Tokens tokens) const {
  const Query query{parent, tokens};
  const auto next = entries_.lower_bound(query);
  const Entry after = compare(next, query);
  const Entry before = next == entries_.begin() ? Entry{} : compare(std::prev(next), query);
  return after.common > before.common ? after : before;
}

// A prefix sorts before the query, and is also a prefix of whatever lies between the two.
PrefixIndex::Entry PrefixIndex::longest_prefix(std::int32_t parent, Tokens tokens) const {
  while (true) {
    const auto next = entries_.upper_bound(Query{parent, tokens});
    const Entry before = next == entries_.begin() ? Entry{} : compare(std::prev(next), {parent, tokens});
    if (before.common == before.tokens) return before;
    tokens = tokens.first(before.common);
  }
}

void PrefixIndex::insert(std::int32_t parent, Tokens tokens, std::int32_t page) {
  places_.emplace(page, entries_.emplace(Key{parent, {tokens.begin(), tokens.end()}}, page).first);
}

void PrefixIndex::erase(std::int32_t page) { entries_.erase(places_.extract(page).mapped()); }

std::vector<std::int32_t> PrefixIndex::pages() const {
  std::vector<std::int32_t> all;
  all.reserve(entries_.size());
  for (const auto& [key, page] : entries_) all.push_back(page);
  return all;
}

}  // namespace halfbyte::cache
