// What the quantizers and the GEMMs that read their results agree on.
#pragma once

#include "core/arithmetic.h"
#include "halfbyte/svdq_weights.h"

namespace halfbyte::cuda::act_quant {

/// An accumulator gives a thread two neighbouring columns in every eight. The weights' rows are shuffled
/// within each run of 32, so that its eight columns there are neighbouring channels: one 16-byte store.
inline constexpr int kRunChannels = 32;

HALFBYTE_HOST_DEVICE constexpr int padded_rank(std::int64_t rank) {
  return static_cast<int>(round_up(rank, LowRank::kRanksPerScale));
}

}  // namespace halfbyte::cuda::act_quant
