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
  return std::max(floor, largest + row.temperature * std::log(row.min_p));
}

std::int64_t sample_row(std::span<const float> logits, const SamplingRow& row) {
  if (row.given >= 0) return row.given;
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

/// The logarithm of the sum of exp(logit - largest).
inline float log_sum(std::span<const float> logits, float largest) {
  constexpr std::int64_t kRun = 64 * kLanes;  // Float32 sums of this many terms lose next to nothing.
  double total = 0;
  std::int64_t i = 0;
  for (; i + kRun <= std::ssize(logits); i += kRun) {
    Floats sums{};
    for (std::int64_t j = i; j < i + kRun; j += kLanes)
      sums += exponential(larger(broadcast(-kInfinity), load<Floats>(logits.data() + j)) - largest);
    total += sum_of_lanes(sums);
  }
  for (; i < std::ssize(logits); ++i) total += std::isnan(logits[i]) ? 0 : std::exp(logits[i] - largest);
  return static_cast<float>(std::log(total));
}

void fill_logprobs(std::span<const float> logits, std::int32_t token, LogprobRow& row) {
  const float largest = maximum(logits.data(), std::ssize(logits));
  row.logprob = std::numeric_limits<float>::quiet_NaN();
  if (!std::isfinite(largest)) return;
  const float log_total = log_sum(logits, largest);
  const auto logit = [&](std::int32_t index) {
    return std::isnan(logits[index]) ? -kInfinity : logits[index];
  };
  row.logprob = logit(std::max(token, 0)) - largest - log_total;
  if (row.top == 0) return;

  std::int32_t* top = row.top_tokens;
  for (std::int32_t index = 0; index < std::ssize(logits); ++index) {
    if (index >= row.top && logit(index) <= logit(top[row.top - 1])) continue;
    int place = std::min(index, row.top - 1);
    for (; place > 0 && logit(top[place - 1]) < logit(index); --place) top[place] = top[place - 1];
    top[place] = index;
  }
  for (int i = 0; i < row.top; ++i) row.top_logprobs[i] = logit(top[i]) - largest - log_total;
}

}  // namespace

void HALFBYTE_ISA::adjust_logits(const AdjustCall& call) {
  auto* logits = static_cast<float*>(call.logits.data);
  const std::int64_t vocabulary = call.logits.shape[1];
  for (const Adjustment& adjust : call.adjustments) {
    float& logit = logits[adjust.row * vocabulary + adjust.token];
    logit = adjust(logit);
  }
  for (const std::uint32_t* mask = call.masks; const std::int32_t row : call.masked_rows) {
    for (std::int64_t token = 0; token < vocabulary; ++token) {
      if ((mask[token / 32] >> token % 32 & 1) == 0) logits[row * vocabulary + token] = -kInfinity;
    }
    mask += mask_words(vocabulary);
  }
}

void HALFBYTE_ISA::logprobs(const LogprobCall& call) {
  const std::int64_t vocabulary = call.logits.shape[1];
  parallel_for(std::ssize(call.rows), 2 * vocabulary, [&](std::int64_t begin, std::int64_t end) {
    for (LogprobRow& row : call.rows.subspan(begin, end - begin)) {
      const std::span logits(static_cast<const float*>(call.logits.data) + row.row * vocabulary, vocabulary);
      fill_logprobs(logits, static_cast<const std::int32_t*>(call.tokens.data)[row.row], row);
    }
  });
}

void HALFBYTE_ISA::feed_tokens(const FeedCall& call) {
  for (std::int32_t& token : std::span(static_cast<std::int32_t*>(call.tokens.data), call.tokens.shape[0])) {
    if (token < 0) token = std::max(call.drawn[FeedCall::placeholder(token)], 0);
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
