#include "ops/cuda_linear_cost.h"

#include <algorithm>

namespace halfbyte::ops {

using cuda::Family;

std::int64_t output_tiles(const cuda::KernelConfig& config, const CudaProblem& problem) {
  return std::int64_t{ceil_div(problem.layout.channel_tiles * cuda::kTileChannels, config.tile.channels)} *
         ceil_div(problem.tokens, config.tile.tokens);
}

double estimated_microseconds(const cuda::KernelConfig& config, const CudaProblem& problem,
                              const GpuInfo& gpu) {
  const double memory = static_cast<double>(problem.layout.bytes()) / 3.0e6;
  if (config.family == Family::gemv)
    return memory + problem.tokens * 0.5 + (config.blocks_per_sm == 1 ? 2 : 0);
  const auto waves =
      static_cast<double>(ceil_div(output_tiles(config, problem) * config.splits, gpu.multiprocessors));
  const double block = std::max(config.tile.tokens, 40) * config.tile.channels / 128 * 8 / 1700.0;
  const double compute =
      waves * (ceil_div(problem.layout.k_blocks, config.splits) * block + 0.5 * config.splits);
  return std::max(memory, compute * (config.family == Family::mma ? 3 : 1)) +
         (config.blocks_per_sm == 1 ? 4 : 2);
}

}  // namespace halfbyte::ops
