#include "engine/adjustments.h"

#include <limits>

namespace halfbyte::engine {

Adjustments::Adjustments(const Request& request) {
  for (const auto& [token, bias] : request.logit_bias) list_[place_of(token)].bias = bias;
  if (request.repetition_penalty == 1) return;
  for (const std::int32_t token : request.prompt)
    list_[place_of(token)].repetition = request.repetition_penalty;
}

std::size_t Adjustments::place_of(std::int32_t token) {
  const auto [place, is_new] = places_.try_emplace(token, list_.size());
  if (is_new) list_.push_back({.token = token});
  return place->second;
}

void Adjustments::add(std::int32_t token, const Request& request) {
  const bool counted = request.presence_penalty != 0 || request.frequency_penalty != 0;
  if (!counted && request.repetition_penalty == 1) return;
  const std::size_t own = place_of(token);
  list_[own].repetition = request.repetition_penalty;
  if (!counted) return;
  const auto set = [&](std::size_t place, float count) {
    list_[place].penalty = request.presence_penalty + count * request.frequency_penalty;
  };
  if (request.penalty_decay < 1) {
    for (auto& [place, count] : counts_) {
      // Arithmetic on subnormal numbers is slow, and a decaying count would stay among them for ever.
      count = count < std::numeric_limits<float>::epsilon() ? 0 : count * request.penalty_decay;
      set(place, count);
    }
  }
  set(own, counts_[own] += 1);
}

}  // namespace halfbyte::engine
