// The repetition penalties of one request.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "halfbyte/model.h"
#include "ops/sample/sample.h"

namespace halfbyte::engine {

/// Throws unless the request's penalties are in range.
void check_penalties(const Request& request);

class Repetitions {
 public:
  /// Counts a generated token, if the request has penalties.
  void add(std::int32_t token, const Request& request);

  /// One for each different token so far.
  std::span<const Penalty> penalties() const { return penalties_; }

 private:
  std::vector<Penalty> penalties_;
  std::vector<float> counts_;
};

}  // namespace halfbyte::engine
