#pragma once

#include "device/cpu/isa.h"
#include "ops/gemm/call.h"
#include "ops/gemm/cpu/panels.h"

namespace halfbyte {
/// With `int8`, activations are rounded in blocks, which dense and E4M3 weights do not allow. A row's bits
/// depend on neither the other rows nor the number of threads.
HALFBYTE_DECLARE_FOR_ISAS(void weight_only_gemm(std::span<const PackedWeights> matrices, const GemmCall& call,
                                                bool int8);)
}  // namespace halfbyte
