// The biases and the repetition penalties of one request.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

#include "halfbyte/generation.h"
#include "ops/sample/sample.h"

namespace halfbyte::engine {

class Adjustments {
 public:
  Adjustments() = default;
  explicit Adjustments(const Request& request);

  /// Counts a generated token.
  void add(std::int32_t token, const Request& request);

  /// One for each token whose logit changes.
  std::span<const Adjustment> list() const { return list_; }

 private:
  std::size_t place_of(std::int32_t token);

  std::vector<Adjustment> list_;
  std::unordered_map<std::int32_t, std::size_t> places_;
  std::unordered_map<std::size_t, float> counts_;  ///< Of generated tokens, by place.
};

}  // namespace halfbyte::engine
