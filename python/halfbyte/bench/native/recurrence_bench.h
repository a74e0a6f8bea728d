// Checks and times the delta rules on one prompt, from the projections to the gated and normalized heads.
#pragma once

#include <cstdint>

#include "bench/native/timing.h"

namespace halfbyte::bench {

// The error is against the same operator on the CPU. Both throw an Error instead of timing a wrong result.

/// In float16.
Measurement measure_state_update(Device device, std::int64_t tokens, std::int64_t heads);

/// In bfloat16, with heads of 128.
Measurement measure_delta_net(Device device, std::int64_t tokens, int key_heads, int value_heads);

}  // namespace halfbyte::bench
