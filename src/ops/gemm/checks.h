// The argument checks of linear layers. Each throws an ArgumentError or an UnsupportedError.
#pragma once

#include <cstdint>
#include <span>

#include "ops/act_quant/act_quant.h"
#include "ops/gemm/call.h"

namespace halfbyte::ops {

void check_weights(const SvdqWeights& weights);
void check_low_rank(const LowRank& low_rank, const LinearFormat& format);

/// One finite scale for each 16 ranks.
void check_rank_scales(std::span<const float> scales, std::int64_t rank);

/// Whether a layer of `outputs` channels can have this epilogue at all. No tensor is looked at.
void check_epilogue_width(const Epilogue& epilogue, std::int64_t outputs);

void check_call(const GemmCall& call, const LinearFormat& format, Device device);

}  // namespace halfbyte::ops
