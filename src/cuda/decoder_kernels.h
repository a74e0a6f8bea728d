// The GPU side of ops/decoder_ops.h. The arguments have been checked and have at least one row.
#pragma once

#include <array>
#include <cstddef>

#include "core/operands.h"

namespace halfbyte::cuda {

inline constexpr std::array kHeadSizes{64, 96, 128, 256};

/// `call.workspace` holds at least `attention_workspace_bytes`.
void attention(const AttentionCall& call);
std::size_t attention_workspace_bytes(Device device, int query_heads, int head_size, int sequences);

void sample(const SampleCall& call);
void gather_rows(const GatherCall& call);

/// Reads `bytes` (a multiple of 16) and does nothing else: the floor under any kernel that needs them.
/// Like a layer, it may fetch before the kernel ahead of it has finished.
void streaming_read(Device device, const void* data, std::size_t bytes, Stream stream);

}  // namespace halfbyte::cuda
