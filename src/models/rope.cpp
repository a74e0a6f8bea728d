#include "models/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/check_number.h"

namespace halfbyte::models {
namespace {

/// How much of a pair's frequency is left undivided.
double unscaled_share(const RopeConfig& rope, int pair, int pairs, double frequency) {
  const double turns_per_radian = static_cast<double>(rope.original_context) / (2 * std::numbers::pi);
  if (rope.scaling == RopeScaling::llama3) {
    const double band = rope.high_frequency_factor - rope.low_frequency_factor;
    return std::clamp((turns_per_radian * frequency - rope.low_frequency_factor) / band, 0.0, 1.0);
  }
  if (rope.scaling != RopeScaling::yarn) return rope.scaling == RopeScaling::none ? 1 : 0;
  const auto pair_with = [&](double turns) {
    return pairs * std::log(turns_per_radian / turns) / std::log(rope.theta);
  };
  const double low =
      std::max(rope.truncate ? std::floor(pair_with(rope.beta_fast)) : pair_with(rope.beta_fast), 0.0);
  const double high = std::min(
      rope.truncate ? std::ceil(pair_with(rope.beta_slow)) : pair_with(rope.beta_slow), 2.0 * pairs - 1);
  return 1 - std::clamp((pair - low) / (high == low ? 1e-3 : high - low), 0.0, 1.0);
}

}  // namespace

int turned_pairs(const RopeConfig& rope, int head_size) {
  return rope.scaling == RopeScaling::proportional ? head_size / 2
                                                   : static_cast<int>(head_size * rope.fraction) / 2;
}

void validate(const RopeConfig& rope, int head_size) {
  check_positive("rope theta", rope.theta);
  check_positive("rope factor", rope.factor);
  check_positive("rope attention_factor", rope.attention_factor);
  if (!(rope.fraction >= 0 && rope.fraction <= 1))
    fail("rope fraction: expected 0 to 1, found ", rope.fraction);
  if (rope.scaling == RopeScaling::proportional) return;
  if (const auto channels = static_cast<int>(head_size * rope.fraction); channels % 2 != 0)
    fail("rope fraction: expected an even number of channels that turn, found ", channels);
  if (rope.scaling == RopeScaling::none || rope.scaling == RopeScaling::linear) return;
  check_positive("rope original_context", static_cast<double>(rope.original_context));
  if (rope.scaling == RopeScaling::llama3) {
    check_positive("rope low_frequency_factor", rope.low_frequency_factor);
    check_positive("rope high_frequency_factor - low_frequency_factor",
                   rope.high_frequency_factor - rope.low_frequency_factor);
  } else if (rope.scaling == RopeScaling::yarn) {
    check_positive("rope theta - 1", rope.theta - 1);
    check_positive("rope beta_fast", rope.beta_fast);
    check_positive("rope beta_slow", rope.beta_slow);
  } else {
    for (const auto& [name, factors] :
         {std::pair{"rope short_factors", &rope.short_factors}, {"rope long_factors", &rope.long_factors}}) {
      if (std::ssize(*factors) != turned_pairs(rope, head_size))
        fail(name, ": expected ", turned_pairs(rope, head_size), " values, found ", factors->size());
      for (const double factor : *factors) check_positive(name, factor);
    }
  }
}

std::vector<float> rope_frequencies(const RopeConfig& rope, int head_size) {
  const int pairs = turned_pairs(rope, head_size);
  const bool two_tables = rope.scaling == RopeScaling::longrope;
  std::vector<float> frequencies(two_tables ? 2 * pairs : pairs);
  for (int i = 0; i < static_cast<int>(head_size * rope.fraction) / 2; ++i) {
    const double frequency = std::pow(rope.theta, -1.0 * i / pairs);
    frequencies[i] = static_cast<float>(two_tables ? frequency / rope.short_factors[i]
                                                   : std::lerp(frequency / rope.factor, frequency,
                                                               unscaled_share(rope, i, pairs, frequency)));
    if (two_tables) frequencies[pairs + i] = static_cast<float>(frequency / rope.long_factors[i]);
  }
  return frequencies;
}

}  // namespace halfbyte::models
