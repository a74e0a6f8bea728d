#pragma once

#include "halfbyte/rwkv_ops.h"
#include "ops/reference.h"

namespace halfbyte::reference {

/// `weight` is W[C, F].
std::vector<double> channel_mix(const rwkv::ChannelMixCall& call, std::span<const float> weight);

}  // namespace halfbyte::reference
