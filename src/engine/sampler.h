// The second half of a step: from logits to tokens and log-probabilities.
//
// It is queued apart from the network, once the tokens of the step before are known, so penalties and masks
// can follow from those while the device is busy. The kernels read their lists and write their results in
// staging memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "engine/buffer.h"
#include "halfbyte/generation.h"
#include "ops/sample/sample.h"

namespace halfbyte::engine {

/// What becomes of one row of logits.
struct Draw {
  SamplingRow sampling{.given = 0};
  std::span<const Adjustment> adjustments;  ///< Their rows are ignored.
  std::vector<std::uint32_t> mask;
  std::optional<int> logprobs;
};

class Sampler {
 public:
  Sampler(Device device, std::int64_t max_rows, Stream stream);

  /// One draw for each row, which may be changed. The draws before these must have been waited for.
  void start(const TensorView& logits, std::span<const Draw> draws);
  void wait() { finished_->wait(); }

  /// After `wait` on the host, and in the stream's order on the device. Its address never changes.
  const std::int32_t* tokens() const { return static_cast<const std::int32_t*>(tokens_.get()); }

  /// After `wait`, for a row that asked for them. Nothing if its logits are not finite.
  std::optional<Logprobs> logprobs(std::size_t row) const;

  std::size_t bytes() const { return unchanged_.bytes(); }

 private:
  struct Lists;

  static Lists lay_out(void* memory, std::span<const Draw> draws);

  Runtime* runtime_;
  Stream stream_;
  std::unique_ptr<Event> finished_;
  std::shared_ptr<void> tokens_;
  Buffer lists_;
  Buffer unchanged_;  ///< A copy of the logits, if they are both adjusted and scored.
  std::vector<const LogprobRow*> scores_;
};

}  // namespace halfbyte::engine
