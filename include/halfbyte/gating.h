#pragma once

#include <limits>

namespace halfbyte {

/// How a gated MLP joins its two projections. With g = min(gate, limit), and u the up projection clamped to
/// the limit on both sides, it gives g * sigmoid(slope * g + cubic * g^3) * (u + shift). The default is
/// SwiGLU.
struct Gating {
  float slope = 1;
  float cubic = 0;
  float limit = std::numeric_limits<float>::infinity();
  float shift = 0;

  /// The tanh form, as in Gemma.
  static constexpr Gating gelu() { return {.slope = 1.59576912F, .cubic = 0.0713548163F}; }

  /// As in gpt-oss.
  static constexpr Gating clamped(float limit) { return {.slope = 1.702F, .limit = limit, .shift = 1}; }

  friend constexpr bool operator==(const Gating&, const Gating&) = default;
};

}  // namespace halfbyte
