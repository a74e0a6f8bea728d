#include "cache/page_store.h"

#include <utility>

#include "core/runtime.h"

namespace halfbyte::ops {

PageStore::PageStore(const KvCacheOptions& options)
    : device_(options.device),
      heads_(options.kv_heads),
      keys_{options.head_size, options.key_bits, true},
      values_{options.head_size, options.value_bits, false} {}

std::size_t PageStore::page_bytes() const {
  return static_cast<std::size_t>(heads_) * (keys_.bytes() + values_.bytes());
}

std::byte* PageStore::address(std::int64_t page) const {
  return static_cast<std::byte*>(memory_.get()) + page * page_bytes();
}

void PageStore::grow(std::int64_t pages, Stream stream) {
  if (pages <= pages_) return;
  Runtime& runtime = Runtime::of(device_);
  std::shared_ptr<void> memory = runtime.allocate(pages * page_bytes());
  if (pages_ > 0) runtime.copy(memory.get(), memory_.get(), bytes(), stream);
  memory_ = std::move(memory);  // Releasing the old memory waits for the copy.
  pages_ = pages;
}

void PageStore::copy_page(std::int32_t to, std::int32_t from, Stream stream) const {
  Runtime::of(device_).copy(address(to), address(from), page_bytes(), stream);
}

void PageStore::clear_page(std::int32_t page, Stream stream) const {
  Runtime::of(device_).fill(address(page), 0, page_bytes(), stream);
}

PageStore PageStore::download(std::span<const std::int32_t> pages, Stream stream) const {
  PageStore host = *this;
  host.device_ = Device::cpu();
  host.pages_ = 0;
  host.grow(std::ssize(pages), {});
  Runtime& runtime = Runtime::of(device_);
  for (std::int64_t i = 0; i < host.pages_; ++i) {
    runtime.copy(host.address(i), address(pages[i]), page_bytes(), stream);
  }
  runtime.synchronize(stream);
  return host;
}

void PageStore::describe(AttentionCall& call) const {
  const auto pages = [&](const PageLayout& layout, std::int64_t first_byte) {
    TensorView memory(address(0) + first_byte, DType::uint8, {pages_, heads_, layout.bytes()}, device_);
    memory.strides[0] = static_cast<std::int64_t>(page_bytes());
    return CachePages{memory, layout.bits};
  };
  call.kv_heads = heads_;
  call.head_size = keys_.head_size;
  call.key_pages = pages(keys_, 0);
  call.value_pages = pages(values_, std::int64_t{heads_} * keys_.bytes());
}

}  // namespace halfbyte::ops
