#pragma once

#include "core/operands.h"
#include "cpu/kernels.h"
#include "cpu/packed_weights.h"

namespace halfbyte::cpu {

/// The call has been checked and has at least one row. Dense weights take only `Route::floating`.
/// A row's bits depend on neither the other rows nor the number of threads.
void linear(const PackedWeights& weights, const LinearCall& call, const Kernels& kernels, Route route);

}  // namespace halfbyte::cpu
