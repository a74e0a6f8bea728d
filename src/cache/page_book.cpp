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
  std::int64_t used = pages() - std::ssize(free_);
  std::map<std::int32_t, std::int32_t> writers;
  for (std::size_t s = 0; s < counts.size(); ++s) {
    used += pages_for(std::int64_t{lengths_[s]} + counts[s]) - std::ssize(tables_[s]);
    if (!writes_to_last_page(s, counts[s])) continue;
    // The last owner of a shared page keeps it.
    const std::int32_t page = tables_[s].back();
    if (owners_[page] > 1 && ++writers[page] < owners_[page]) ++used;
  }
  return used;
}

void PageBook::grow(std::int64_t pages) {
  const std::int64_t before = this->pages();
  free_.reserve(pages);
  owners_.resize(pages);
  for (std::int64_t page = pages; page-- > before;) free_.push_back(static_cast<std::int32_t>(page));
}

std::vector<PageBook::NewPage> PageBook::extend(Integers counts) {
  std::vector<NewPage> taken;
  for (std::size_t s = 0; s < counts.size(); ++s) {
    std::vector<std::int32_t>& table = tables_[s];
    if (writes_to_last_page(s, counts[s]) && owners_[table.back()] > 1) {
      taken.push_back({take(), table.back()});
      release(std::exchange(table.back(), taken.back().page));
    }
    while (std::ssize(table) < pages_for(lengths_[s] + counts[s])) {
      taken.push_back({take()});
      table.push_back(taken.back().page);
    }
    lengths_[s] += counts[s];
  }
  return taken;
}

void PageBook::select(Integers indices) {
  std::vector<std::int32_t> lengths;
  std::vector<std::vector<std::int32_t>> tables;
  for (const std::int32_t index : indices) {
    lengths.push_back(lengths_[index]);
    tables.push_back(tables_[index]);
  }
  for (const auto& table : tables) {
    for (const std::int32_t page : table) ++owners_[page];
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

std::int32_t PageBook::take() {
  const std::int32_t page = free_.back();
  free_.pop_back();
  owners_[page] = 1;
  return page;
}

void PageBook::release(std::int32_t page) {
  if (--owners_[page] == 0) free_.push_back(page);
}

}  // namespace halfbyte::ops
