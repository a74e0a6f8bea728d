#pragma once

#include <cstdint>

#include "ops/packed_linear.h"

namespace halfbyte::ops {

/// What a `rwkv::ChannelMix` of this format would take and run, without making it.
LinearPlan plan_channel_mix(const WeightFormat& format, std::int64_t rows, const LinearOptions& options);

}  // namespace halfbyte::ops
