#include "ops/sample/sample.h"
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <span>

// What follows is compiled for one instruction set.
#include "device/cpu/vectors.h"

namespace halfbyte::cpu {
namespace {

/// Ignores NaN; minus infinity if there is nothing else.
inline float maximum(const float* values, std::int64_t count) {
  Floats highs = broadcast(-kInfinity);
  std::int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) highs = larger(highs, load<Floats>(values + i));
  for (; i < count; ++i) highs = larger(highs, broadcast(values[i]));
  return largest_lane(highs);
}

/// Finds where a running sum over the logits, largest first, reaches a target, without sorting them: a
/// histogram of their distance from the largest finds the bin, and only that bin is sorted.
class Ranking {
 public:
  Ranking(std::span<const float> logits, float largest, float temperature)
      : logits_(logits), largest_(largest), bins_per_logit_(kBins / kRange / temperature) {}

  /// The logit at which the sum of `weight(logit)` reaches `target(total)`. Logits below `floor` are left
  /// out, and `floor` is the answer if the cut is too far down to matter.
  template <class Weight, class Target>
  float cut(float floor, Weight weight, Target target) const {
    std::array<double, kBins + 1> sums{};
    double total = 0;
    for (const float logit : logits_) {
      if (!(logit >= floor) || bin(logit) == kBins) continue;
      const double value = weight(logit);
      sums[bin(logit)] += value;
      total += value;
    }
    double missing = target(total);
    int last = 0;
    while (last < kBins && sums[last] < missing) missing -= sums[last++];
    if (last == kBins) return floor;

    thread_local Scratch memory;
    auto* begin = memory.get<float>(std::ssize(logits_));
    float* end = std::ranges::copy_if(logits_, begin, [&](float logit) {
                   return logit >= floor && bin(logit) == last;
                 }).out;
    std::sort(begin, end, std::greater{});
    for (; begin + 1 < end; ++begin) {
      missing -= weight(*begin);
      if (missing <= 0) break;
    }
    return *begin;
  }

 private:
  static constexpr int kBins = 1024;

  /// A z this far below the largest cannot be drawn, as the noise spans less than 20, and 2^24 of them would
  /// not change a float32 sum of the softmax.
  static constexpr double kRange = 36;

  int bin(float logit) const {
    return static_cast<int>(std::min<double>((double{largest_} - logit) * bins_per_logit_, kBins));
  }

  std::span<const float> logits_;
  float largest_;
  double bins_per_logit_;
};

float smallest_kept(std::span<const float> logits, float largest, const SamplingRow& row) {
  const Ranking ranking(logits, largest, row.temperature);
  float floor = -kInfinity;
  if (row.top_k > 0) {
    floor = ranking.cut(
        floor, [](float) { return 1.0; }, [&](double) { return row.top_k; });
  }
  if (row.top_p < 1) {
    const auto weight = [&](float logit) { return std::exp((logit - largest) / row.temperature); };
    floor = ranking.cut(floor, weight, [&](double total) { return total * row.top_p; });
  }
  return floor;
}

std::int64_t sample_row(std::span<const float> logits, const SamplingRow& row) {
  const float largest = maximum(logits.data(), std::ssize(logits));
  if (!std::isfinite(largest)) return SamplingRow::kNotFinite;
  std::int64_t token = std::ranges::find(logits, largest) - logits.begin();
  if (row.temperature == 0) return token;

  const auto noise = [](double unit) { return -std::log(-std::log(unit)); };
  const float floor = smallest_kept(logits, largest, row);
  const double coldness = 1.0 / row.temperature;
  double best = noise(random_unit(row.seed, token));
  for (std::int64_t i = 0; i < std::ssize(logits); ++i) {
    if (!(logits[i] >= floor)) continue;
    // The noise is below -log(1 - u), which the exponent of 1 - u bounds. Few logits get past that.
    const double z = (double{logits[i]} - largest) * coldness;
    const float unit = random_unit(row.seed, i);
    const int exponent = (std::bit_cast<std::int32_t>(1 - unit) >> 23) - 127;
    if (z - 0.7 * exponent < best) continue;
    const double score = z + noise(unit);
    if (score > best || (score == best && i < token)) {
      best = score;
      token = i;
    }
  }
  return token;
}

}  // namespace

void HALFBYTE_ISA::penalize(const PenaltyCall& call) {
  auto* logits = static_cast<float*>(call.logits.data);
  for (const Penalty& penalty : std::span(call.penalties, call.count)) {
    if (penalty.row >= 0) logits[penalty.row * call.logits.shape[1] + penalty.token] -= penalty.amount;
  }
}

void HALFBYTE_ISA::sample(const SampleCall& call) {
  const std::int64_t vocabulary = call.logits.shape[1];
  parallel_for(call.logits.shape[0], vocabulary, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) {
      const std::span logits(static_cast<const float*>(call.logits.data) + i * vocabulary, vocabulary);
      static_cast<std::int32_t*>(call.tokens.data)[i] =
          static_cast<std::int32_t>(sample_row(logits, call.rows[i]));
    }
  });
}

}  // namespace halfbyte::cpu

HALFBYTE_END_SIMD
