// Which GPU kernel runs the GEMM of an SVDQuant or W8A8 layer. These are pure functions, so they are
// tested without a GPU.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/runtime.h"
#include "ops/gemm/call.h"

namespace halfbyte::ops {

enum class ScaledKernel { gemv, wgmma_paired, wgmma, mma };

std::string kernel_name(ScaledKernel kernel);

/// Those that can run, the best first. `gemv` stands for the one after it in a call with an `Epilogue`: the
/// two have the same sums.
std::vector<ScaledKernel> scaled_kernels(const ScaledFormat& format, std::int64_t rows, const GpuInfo& gpu);

/// The one of that name, or the best if it is empty. Throws an ArgumentError if it cannot run.
ScaledKernel choose_scaled_kernel(const ScaledFormat& format, std::int64_t rows, const GpuInfo& gpu,
                                  const std::string& name);

/// Whether both operands are written out in 16 bits first.
constexpr bool takes_wide_operands(const ScaledFormat& format, ScaledKernel kernel) {
  if (format.route == Activations::floating) return true;
  return format.route == Activations::int4 &&
         (format.weights == CodeType::e2m1 || kernel != ScaledKernel::mma);
}

}  // namespace halfbyte::ops
