// The page table, token starts and lengths of an AttentionCall, kept on the device from call to call.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "cache/page_book.h"
#include "ops/attention/attention.h"

namespace halfbyte::ops {

class DeviceTables {
 public:
  DeviceTables() = default;

  /// Room for `sequences` sequences of `width` pages.
  DeviceTables(Device device, std::int64_t sequences, std::int64_t width);

  std::int64_t sequences() const { return sequences_; }
  std::int64_t width() const { return width_; }
  std::size_t bytes() const;

  /// Queues an upload of the sequences whose count is not 0, and points `call` at them. It never waits.
  void describe(const PageBook& book, PageBook::Integers counts, AttentionCall& call);

  /// Points a call that is being captured, of `tokens` tokens a sequence, at whatever `describe` will have
  /// uploaded before each replay.
  void describe_replays(std::int32_t tokens, AttentionCall& call);

 private:
  /// The memory is four rows of sequences + 1 integers, and then the page table.
  enum Row { kStarts, kLengths, kUnitStarts, kReplayStarts, kTable };

  std::int64_t first(Row row) const { return row * (sequences_ + 1); }
  std::int32_t* on_device(Row row) const { return static_cast<std::int32_t*>(memory_.get()) + first(row); }
  void point(AttentionCall& call, Row starts, std::int64_t sequences) const;
  void upload(std::int64_t begin, std::int64_t end, Stream stream) const;

  Device device_;
  std::int64_t sequences_ = 0;
  std::int64_t width_ = 0;
  std::shared_ptr<void> memory_;
  std::vector<std::int32_t> image_;  ///< What the device holds once the queued uploads are done.
  std::map<std::int32_t, std::vector<std::int32_t>> replay_starts_;  ///< Graphs read these.
};

}  // namespace halfbyte::ops
