// Sampling without sorting. One block takes one row, and makes a few passes over it in L2.
//
// The draw is the largest Gumbel-perturbed logit above a floor. Top-k sets the floor by radix selection.
// Top-p raises it by rejection: if too much weight lies above the winner, it is outside the nucleus, and so
// is everything below it. The noise stays the same between rounds, so the result is the nucleus's own winner.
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

struct Arguments {
  const float* logits;
  const SamplingRow* rows;
  std::int32_t* tokens;
  int vocabulary;
};

__device__ int draw(const LogitRow& row, int size, const SamplingRow& settings) {
  if (settings.given >= 0) return settings.given;
  const Candidate top = row.best([](float logit, int) { return logit; });
  if (!isfinite(top.score)) return SamplingRow::kNotFinite;
  if (settings.temperature <= 0) return top.index;

  const auto relative = [&](float logit) { return (logit - top.score) / settings.temperature; };
  const auto weight_from = [&](float lowest) {
    return row.sum([&](float logit) { return logit >= lowest ? __expf(relative(logit)) : 0.0F; });
  };
  float floor = settings.top_k > 0 && settings.top_k < size ? row.largest(settings.top_k) : -INFINITY;
  const float nucleus = settings.top_p < 1 ? settings.top_p * weight_from(floor) : 0;
  const float hopeless = top.score + fmaxf(-kNoiseSpan, logf(settings.min_p)) * settings.temperature;
  while (true) {
    floor = fmaxf(floor, hopeless);
    const int winner = row.best([&](float logit, int index) {
                            return logit >= floor
                                       ? relative(logit) - logf(-logf(random_unit(settings.seed, index)))
                                       : -INFINITY;
                          })
                           .index;
    if (!(settings.top_p < 1 && row[winner] < top.score)) return winner;
    floor = nextafterf(row[winner], INFINITY);
    if (weight_from(floor) < nucleus) return winner;
  }
}

__global__ void __launch_bounds__(kRowThreads) sample_kernel(const __grid_constant__ Arguments arguments) {
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();
  const LogitRow row(arguments.logits + std::int64_t{blockIdx.x} * arguments.vocabulary,
                     arguments.vocabulary);
  const SamplingRow settings = arguments.rows[blockIdx.x];
  const int token = draw(row, arguments.vocabulary, settings);
  if (threadIdx.x == 0) arguments.tokens[blockIdx.x] = token;
}

}  // namespace

void sample(const SampleCall& call) {
  launch<sample_kernel>(
      {call.logits.device, call.stream}, {dim3(call.logits.shape[0]), kRowThreads},
      Arguments{static_cast<const float*>(call.logits.data), call.rows,
                static_cast<std::int32_t*>(call.tokens.data), static_cast<int>(call.logits.shape[1])});
}

}  // namespace halfbyte::cuda
