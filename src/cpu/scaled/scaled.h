// SVDQuant and W8A8 on the CPU. Calls have been checked, and have at least one row. A row's sums depend on
// neither the other rows nor the number of threads.
#pragma once

#include "cpu/kernels.h"
#include "cpu/scaled/panels.h"

namespace halfbyte::cpu {

void quantize_rows(const TensorView& x, const ActivationQuantizer& quantizer, const ActivationCodes& out,
                   const Kernels& kernels);

void scaled_linear(const ScaledPanels& weights, const ScaledCall& call, const Kernels& kernels);

}  // namespace halfbyte::cpu
