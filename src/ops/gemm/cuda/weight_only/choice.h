// Which GPU kernel runs a GEMM. These are pure functions, so they are tested without a GPU.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/runtime.h"
#include "ops/gemm/cuda/weight_only/kernel_config.h"

namespace halfbyte::ops {

struct CudaProblem {
  cuda::TileLayout layout;
  int tokens = 1;
  bool reordered = false;  ///< The weights have an input order.
  bool batch_invariant = false;
};

/// Such as "gemv-b2", "mma-c64-t32" or "wgmma-c128-t16-k4-b2": channels and tokens of a tile, splits of K,
/// and blocks per multiprocessor.
std::string kernel_name(const cuda::KernelConfig& config);

/// Throws an ArgumentError if there is no such kernel.
cuda::KernelConfig parse_kernel_name(std::string_view name);

bool can_run(const cuda::KernelConfig& config, const CudaProblem& problem, const GpuInfo& gpu);

/// The kernels that can run and are worth timing.
std::vector<cuda::KernelConfig> candidate_kernels(const CudaProblem& problem, const GpuInfo& gpu);

/// The candidate with the lowest estimated time.
cuda::KernelConfig choose_kernel(const CudaProblem& problem, const GpuInfo& gpu);

}  // namespace halfbyte::ops
