// The cost model behind the choice of a GPU linear kernel.
#pragma once

#include <cstdint>

#include "ops/gemm/cuda/weight_only/choice.h"

namespace halfbyte::ops {

/// If a grouped GEMM's rows were spread evenly.
constexpr int used_matrices(const CudaProblem& problem) { return std::min(problem.matrices, problem.tokens); }
constexpr int tokens_per_matrix(const CudaProblem& problem) {
  return ceil_div(problem.tokens, used_matrices(problem));
}

/// For the wgmma and mma families.
std::int64_t output_tiles(const cuda::KernelConfig& config, const CudaProblem& problem);

/// The time of one call in a chain of calls, with the weights not in L2.
double estimated_microseconds(const cuda::KernelConfig& config, const CudaProblem& problem,
                              const GpuInfo& gpu);

}  // namespace halfbyte::ops
