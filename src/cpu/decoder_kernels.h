// The CPU side of ops/decoder_ops.h. The arguments have been checked and have at least one row.
#pragma once

#include "core/operands.h"
#include "cpu/kernels.h"

namespace halfbyte::cpu {

/// Always batch invariant.
void attention(const AttentionCall& call, const Kernels& kernels);

void sample(const SampleCall& call, const Kernels& kernels);
void gather_rows(const GatherCall& call);

}  // namespace halfbyte::cpu
