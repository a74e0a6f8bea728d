// Which GPU kernel runs a GEMM. These are pure functions, so they are tested without a GPU.
#pragma once

#include <optional>
#include <vector>

#include "core/runtime.h"
#include "ops/gemm/call.h"
#include "ops/gemm/cuda/weight_only/kernel_config.h"
#include "ops/kernel_choice.h"

namespace halfbyte::ops {

struct CudaProblem {
  cuda::TileLayout layout;
  int tokens = 1;
  bool reordered = false;  ///< The weights have an input order.
  bool batch_invariant = false;
  int matrices = 1;
  bool may_round_input = false;  ///< To E4M3, for the FP8 kernels.
};

/// Whether Hopper can multiply such a weight-only layer in FP8. Float offsets could leave E4M3's range.
bool has_fp8_kernel(const LinearFormat& format);

/// Those that can run, with their estimated times. They have names such as "gemv-b2", "mma-c64-t32" or
/// "wgmma-c64-t16-k4-b2": channels and tokens of a tile, splits of K, and blocks per multiprocessor.
std::vector<Candidate> weight_only_kernels(const CudaProblem& problem, const GpuInfo& gpu);

const cuda::KernelConfig& weight_only_kernel(int id);

/// The wgmma kernel with which `count` such GEMMs together fill most of the card once, without dividing K.
std::optional<cuda::KernelConfig> side_by_side_kernel(const CudaProblem& problem, int count,
                                                      const GpuInfo& gpu);

}  // namespace halfbyte::ops
