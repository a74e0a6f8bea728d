// Log-probabilities. A team of threads takes one row. Each thread keeps the best of its own logits, so for
// each of the likeliest tokens only the thread that had it reads its share again.
#include "device/cuda/launch.h"
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "ops/sample/cuda/row.cuh"
#include "ops/sample/sample.h"

namespace halfbyte::cuda {
namespace {

struct Arguments {
  const float* logits;
  const std::int32_t* tokens;
  LogprobRow* rows;
  int vocabulary;
};

/// The thread's best among those that come after `last`.
__device__ Candidate next_after(const LogitRow& row, Candidate last) {
  Candidate found;
  row.for_each([&](float logit, int index) {
    if (logit < last.score || (logit == last.score && index > last.index))
      found = found.better({logit, index});
  });
  return found;
}

__global__ void __launch_bounds__(kLoneBlockThreads)
    logprobs_kernel(const __grid_constant__ Arguments arguments) {
  ptx::griddepcontrol_launch_dependents();
  RowTeam team;
  ptx::griddepcontrol_wait();
  LogprobRow& result = arguments.rows[RowTeam::row()];
  const int index = result.row;
  const int count = result.top;
  const LogitRow row(team, arguments.logits + std::int64_t{index} * arguments.vocabulary,
                     arguments.vocabulary);
  Candidate own = next_after(row, {INFINITY, -1});
  const float largest = team.best(own).score;
  if (!isfinite(largest)) {
    if (RowTeam::thread() == 0) result.logprob = NAN;
    return;
  }
  const float log_total = logf(row.sum([&](float logit) { return expf(logit - largest); }));
  if (RowTeam::thread() == 0)
    result.logprob = fmaxf(row[max(arguments.tokens[index], 0)], -INFINITY) - largest - log_total;
  for (int rank = 0; rank < count; ++rank) {
    if (team.best(own).index != own.index) continue;
    result.top_tokens[rank] = own.index;
    result.top_logprobs[rank] = own.score - largest - log_total;
    own = next_after(row, own);
  }
}

}  // namespace

void logprobs(const LogprobCall& call) {
  launch<logprobs_kernel>({call.logits.device, call.stream},
                          row_teams(call.logits.device, std::ssize(call.rows)),
                          Arguments{static_cast<const float*>(call.logits.data),
                                    static_cast<const std::int32_t*>(call.tokens.data), call.rows.data(),
                                    static_cast<int>(call.logits.shape[1])});
}

}  // namespace halfbyte::cuda
