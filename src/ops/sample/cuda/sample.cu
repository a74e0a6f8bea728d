// Sampling without sorting. A team of threads takes one row, and makes a few passes over it in L2.
//
// The draw is the largest Gumbel-perturbed logit above a floor. Top-k sets the floor by radix selection.
// Top-p raises it by rejection: if too much weight lies above the winner, it is outside the nucleus, and so
// is everything below it. The noise stays the same between rounds, so the result is the nucleus's own winner.
//
// The winner's score is the logarithm of the kept weight plus Gumbel noise, so it is all but sure to pass a
// bar a little below that. A cheap test leaves some twenty logits that may pass it. Only those get their
// noise, and a later round chooses among them without another pass. Should none pass, the bar is dropped.
#include <cfloat>

#include "core/arithmetic.h"
#include "device/cuda/launch.h"
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "ops/sample/cuda/row.cuh"
#include "ops/sample/sample.h"

namespace halfbyte::cuda {
namespace {

/// Gumbel noise made from `random_unit` spans less than this, so a logit further below the largest cannot
/// win.
constexpr float kNoiseSpan = 20;

/// The noise is below minus this twice in a billion draws.
constexpr float kBarMargin = 3;

struct Arguments {
  const float* logits;
  const SamplingRow* rows;
  std::int32_t* tokens;
  int vocabulary;
};

/// A thread's best score among its logits from a floor on that may pass the bar.
struct Contender {
  Candidate best;
  float logit = 0;
  int rivals = -1;  ///< How many others it had.
};

__device__ int draw(RowTeam& team, const LogitRow& row, int size, const SamplingRow& settings) {
  if (settings.given >= 0) return settings.given;
  const Candidate top = row.best([](float logit, int) { return logit; });
  if (!isfinite(top.score)) return SamplingRow::kNotFinite;
  if (settings.temperature <= 0) return top.index;

  const float coldness = fminf(1 / settings.temperature, FLT_MAX);
  const auto relative = [&](float logit) { return (logit - top.score) * coldness; };
  const auto weight_from = [&](float lowest) {
    return row.sum([&](float logit) { return logit >= lowest ? __expf(relative(logit)) : 0.0F; });
  };
  const float hopeless = top.score + fmaxf(-kNoiseSpan, logf(settings.min_p)) * settings.temperature;
  float floor = settings.top_k > 0 && settings.top_k < size ? row.largest(settings.top_k) : -INFINITY;
  const float kept = settings.top_p * weight_from(settings.top_p < 1 ? floor : fmaxf(floor, hopeless));
  floor = fmaxf(floor, hopeless);
  float bar = logf(fmaxf(kept, 1)) - kBarMargin;

  Contender own;
  bool scans = true;
  while (true) {
    if (scans) {
      own = {};
      row.for_each([&](float logit, int index) {
        // The noise -log(-log(u)) is at most -log(1 - u). The 0.01 covers the roundings.
        const float unit = random_unit(settings.seed, index);
        if (logit < floor || logit == -INFINITY || 1 - unit > __expf(relative(logit) - bar + 0.01F)) return;
        own.best = own.best.better({relative(logit) - logf(-logf(unit)), index});
        if (own.best.index == index) own.logit = logit;
        ++own.rivals;
      });
    }
    const Candidate winner = team.best(own.best);
    if (winner.score < bar) {
      bar = -INFINITY;
      scans = true;
      continue;
    }
    if (!(settings.top_p < 1 && row[winner.index] < top.score)) return winner.index;
    floor = nextafterf(row[winner.index], INFINITY);
    if (weight_from(floor) < kept) return winner.index;
    scans = own.logit < floor && own.rivals > 0;
    if (own.logit < floor) own = {};
  }
}

__global__ void __launch_bounds__(kLoneBlockThreads)
    sample_kernel(const __grid_constant__ Arguments arguments) {
  ptx::griddepcontrol_launch_dependents();
  RowTeam team;
  ptx::griddepcontrol_wait();
  const LogitRow row(team, arguments.logits + std::int64_t{RowTeam::row()} * arguments.vocabulary,
                     arguments.vocabulary);
  const SamplingRow settings = arguments.rows[RowTeam::row()];
  const int token = draw(team, row, arguments.vocabulary, settings);
  if (RowTeam::thread() == 0) arguments.tokens[RowTeam::row()] = token;
}

}  // namespace

void sample(const SampleCall& call) {
  launch<sample_kernel>(
      {call.logits.device, call.stream}, row_teams(call.logits.device, call.logits.shape[0]),
      Arguments{static_cast<const float*>(call.logits.data), call.rows,
                static_cast<std::int32_t*>(call.tokens.data), static_cast<int>(call.logits.shape[1])});
}

}  // namespace halfbyte::cuda
