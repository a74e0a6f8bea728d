#include "cache/page_book.h"

#include <algorithm>
#include <map>
#include <utility>

#include "ops/attention/kv_page.h"

namespace halfbyte::ops {
namespace {

std::int64_t pages_for(std::int64_t tokens) { return ceil_div(tokens, kPageTokens); }

}  // namespace

bool PageBook::writes_to_last_page(std::size_t sequence, std::int32_t count) const {
  return count > 0 && lengths_[sequence] % kPageTokens != 0;
}

std::int64_t PageBook::pages_after(Integers counts) const {
  std::int64_t used = pool_.pages() - pool_.free_pages();
  std::map<std::int32_t, std::int32_t> writers;
  for (std::size_t s = 0; s < counts.size(); ++s) {
    used += pages_for(std::int64_t{lengths_[s]} + counts[s]) - std::ssize(tables_[s]);
    if (!writes_to_last_page(s, counts[s])) continue;
    // The last owner of a shared page keeps it.
    const std::int32_t page = tables_[s].back();
    if (pool_.owners(page) > 1 && ++writers[page] < pool_.owners(page)) ++used;
  }
  return used;
}

std::vector<cache::PageCopy> PageBook::extend(Integers counts) {
  std::vector<cache::PageCopy> taken;
  for (std::size_t s = 0; s < counts.size(); ++s) {
    std::vector<std::int32_t>& table = tables_[s];
    if (writes_to_last_page(s, counts[s]) && pool_.owners(table.back()) > 1) {
      taken.push_back({pool_.take(), table.back()});
      pool_.release(std::exchange(table.back(), taken.back().to));
    }
    while (std::ssize(table) < pages_for(lengths_[s] + counts[s])) {
      taken.push_back({pool_.take(), cache::kNoPage});
      table.push_back(taken.back().to);
    }
    lengths_[s] += counts[s];
  }
  return taken;
}

void PageBook::release(std::int32_t page) {
  if (page != cache::kNoPage) pool_.release(page);
}

void PageBook::slide(Integers counts, int window) {
  for (std::size_t s = 0; s < counts.size(); ++s) {
    int end = counts[s] > 0 ? first_seen_page(lengths_[s] - counts[s], window) : 0;
    for (; end > 0 && tables_[s][end - 1] != cache::kNoPage; --end)
      release(std::exchange(tables_[s][end - 1], cache::kNoPage));
  }
}

bool PageBook::reaches(std::size_t sequence, std::int32_t position, int window) const {
  return position >= lengths_[sequence] ||
         tables_[sequence][first_seen_page(position, window)] != cache::kNoPage;
}

void PageBook::select(Integers indices) {
  std::vector<std::int32_t> lengths;
  std::vector<std::vector<std::int32_t>> tables;
  for (const std::int32_t index : indices) {
    lengths.push_back(lengths_[index]);
    tables.push_back(tables_[index]);
  }
  for (const auto& table : tables) {
    for (const std::int32_t page : table) {
      if (page != cache::kNoPage) pool_.share(page);
    }
  }
  for (const auto& table : tables_) {
    for (const std::int32_t page : table) release(page);
  }
  lengths_ = std::move(lengths);
  tables_ = std::move(tables);
}

void PageBook::crop(Integers lengths) {
  for (std::size_t s = 0; s < lengths.size(); ++s) {
    lengths_[s] = std::min(lengths_[s], lengths[s]);
    for (auto& table = tables_[s]; std::ssize(table) > pages_for(lengths_[s]); table.pop_back()) {
      release(table.back());
    }
  }
}

}  // namespace halfbyte::ops
