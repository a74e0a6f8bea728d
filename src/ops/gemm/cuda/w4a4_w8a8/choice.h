// Which GPU kernel runs the GEMM of an SVDQuant or W8A8 layer. These are pure functions, so they are
// tested without a GPU.
#pragma once

#include <cstdint>
#include <vector>

#include "core/runtime.h"
#include "ops/gemm/linear.h"

namespace halfbyte::ops {

enum class SvdqKernel { gemv, wgmma_paired, wgmma, mma };

/// Those that can run, the best first, with a `SvdqKernel` as their id.
std::vector<Candidate> svdq_kernels(const LinearFormat& format, const CallShape& shape, const GpuInfo& gpu);

/// Whether both operands are written out in 16 bits first.
constexpr bool takes_wide_operands(const LinearFormat& format, SvdqKernel kernel) {
  if (format.compute == Activations::floating) return true;
  return format.compute == Activations::int4 &&
         (format.weight_type() == CodeType::e2m1 || kernel != SvdqKernel::mma);
}

}  // namespace halfbyte::ops
