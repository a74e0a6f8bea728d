#pragma once

#include "ops/gemm/cuda/weight_only/kernels.h"
#include "ops/moe/kernels.h"

namespace halfbyte::cuda {

/// A call that `reads_tokens` must come directly before one that does not.
void launch_routed_gemv(const DispatchCall& call, const Gemv& gemv, bool reads_tokens);

}  // namespace halfbyte::cuda
