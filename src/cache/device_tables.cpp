#include "cache/device_tables.h"

#include <algorithm>
#include <numeric>

#include "core/runtime.h"

namespace halfbyte::ops {
namespace {

constexpr std::size_t kIntegerBytes = sizeof(std::int32_t);

/// CUDA takes up to 64 KB of pageable memory into the stream at once, without waiting for the device.
constexpr std::int64_t kIntegersPerCopy = 8192;

}  // namespace

DeviceTables::DeviceTables(Device device, std::int64_t sequences, std::int64_t width)
    : device_(device), sequences_(sequences), width_(width), image_(first(kTable) + sequences * width) {
  std::iota(&image_[first(kUnitStarts)], &image_[first(kReplayStarts)], 0);
  Runtime& runtime = Runtime::of(device);
  memory_ = runtime.allocate(bytes());
  runtime.copy_now(memory_.get(), image_.data(), bytes());
}

std::size_t DeviceTables::bytes() const { return image_.size() * kIntegerBytes; }

void DeviceTables::describe(const PageBook& book, PageBook::Integers counts, AttentionCall& call) {
  std::int64_t rows = 0;
  std::int64_t changed_begin = std::ssize(image_);
  std::int64_t changed_end = 0;
  for (std::size_t s = 0; s < counts.size(); ++s) {
    if (counts[s] == 0) continue;
    image_[first(kStarts) + rows + 1] = image_[first(kStarts) + rows] + counts[s];
    image_[first(kLengths) + rows] = book.lengths()[s];
    const std::vector<std::int32_t>& pages = book.pages_of(s);
    const std::int64_t begin = first(kTable) + rows++ * width_;
    if (std::equal(pages.begin(), pages.end(), &image_[begin])) continue;
    std::ranges::copy(pages, &image_[begin]);
    changed_begin = std::min(changed_begin, begin);
    changed_end = begin + std::ssize(pages);
  }
  upload(changed_begin, changed_end, call.stream);
  upload(first(kStarts), first(kUnitStarts), call.stream);
  point(call, kStarts, rows);
}

// A graph brings its own token starts, so that no other call can make it reach beyond its tensors.
void DeviceTables::describe_replays(std::int32_t tokens, AttentionCall& call) {
  point(call, tokens == 1 ? kUnitStarts : kReplayStarts, sequences_);
  if (tokens == 1) return;
  std::vector<std::int32_t>& starts = replay_starts_[tokens];
  for (auto s = static_cast<std::int32_t>(starts.size()); s <= sequences_; ++s) starts.push_back(s * tokens);
  Runtime::of(device_).copy(on_device(kReplayStarts), starts.data(), starts.size() * kIntegerBytes,
                            call.stream);
}

void DeviceTables::point(AttentionCall& call, Row starts, std::int64_t sequences) const {
  call.token_starts = TensorView(on_device(starts), DType::int32, {sequences + 1}, device_);
  call.lengths = TensorView(on_device(kLengths), DType::int32, {sequences}, device_);
  call.page_table = TensorView(on_device(kTable), DType::int32, {sequences, width_}, device_);
}

void DeviceTables::upload(std::int64_t begin, std::int64_t end, Stream stream) const {
  for (std::int64_t i = begin; i < end; i += kIntegersPerCopy) {
    const std::size_t bytes = std::min(kIntegersPerCopy, end - i) * kIntegerBytes;
    Runtime::of(device_).copy(on_device(kStarts) + i, &image_[i], bytes, stream);
  }
}

}  // namespace halfbyte::ops
