#include <algorithm>
#include <array>

#include "core/tensor_checks.h"
#include "ops/recurrence/cuda/kernels.h"

namespace halfbyte::cuda {

bool takes_one_token_kernel(const rwkv::StateUpdateCall& call) {
  return call.out.shape[0] == call.batch.sequences &&
         std::ranges::all_of(std::array{&call.w0, &call.a0, &call.k_k, &call.k_a, &call.r_k,
                                        &call.norm_weight, &call.norm_bias},
                             [](const TensorView* parameter) { return ops::starts_on_16_bytes(*parameter); });
}

int blocks_per_head(std::int64_t rows, std::int64_t sequences, std::int64_t heads, const GpuInfo& gpu) {
  if (!has_long_runs(rows, sequences)) return 1;
  // Half a head takes half the time, so two rounds of halves never lose, and gain if the prompts are uneven.
  const std::int64_t room = gpu.multiprocessors / (sequences * heads);
  return room >= 4 ? 4 : room >= 1 ? 2 : 1;
}

}  // namespace halfbyte::cuda
