// The operators that a decoder needs beside its linear layers. Each checks its arguments and runs on their
// device.
#pragma once

#include <cstddef>

#include "core/operands.h"

namespace halfbyte::ops {

void attention(const AttentionCall& call);

/// Enough workspace for any call with these heads and up to `sequences` sequences.
std::size_t attention_workspace_bytes(Device device, int query_heads, int head_size, int sequences);

/// Throws an UnsupportedError unless the device has kernels for this head size.
void check_head_size(Device device, int head_size);

void sample(const SampleCall& call);
void gather_rows(const GatherCall& call);

}  // namespace halfbyte::ops
