#include "engine/repetitions.h"

#include <cmath>
#include <limits>

#include "core/check.h"

namespace halfbyte::engine {

void check_penalties(const Request& request) {
  const auto check_finite = [](const char* name, float value) {
    if (!std::isfinite(value)) fail(name, ": expected a finite number, found ", value);
  };
  check_finite("presence_penalty", request.presence_penalty);
  check_finite("frequency_penalty", request.frequency_penalty);
  if (std::isnan(request.penalty_decay) || request.penalty_decay < 0 || request.penalty_decay > 1) {
    fail("penalty_decay: expected 0 to 1, found ", request.penalty_decay);
  }
}

void Repetitions::add(std::int32_t token, const Request& request) {
  if (request.presence_penalty == 0 && request.frequency_penalty == 0) return;
  bool known = false;
  for (std::size_t i = 0; i < counts_.size(); ++i) {
    // Arithmetic on subnormal numbers is slow, and a decaying count would stay among them for ever.
    counts_[i] = counts_[i] < std::numeric_limits<float>::epsilon() ? 0 : counts_[i] * request.penalty_decay;
    if (penalties_[i].token == token) {
      counts_[i] += 1;
      known = true;
    }
    penalties_[i].amount = request.presence_penalty + counts_[i] * request.frequency_penalty;
  }
  if (known) return;
  penalties_.push_back({.token = token, .amount = request.presence_penalty + request.frequency_penalty});
  counts_.push_back(1);
}

}  // namespace halfbyte::engine
