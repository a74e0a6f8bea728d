#pragma once

#include "ops/recurrence/delta_net.h"
#include "ops/recurrence/recurrence.h"

namespace halfbyte::cuda {

/// Where GPU blocks divide a head, they hand on S r and each head's bonus as floats.
constexpr std::size_t split_update_bytes(std::int64_t rows, std::int64_t channels) {
  return rows * (channels + channels / rwkv::kHeadSize) * sizeof(float);
}

bool takes_one_token_kernel(const rwkv::StateUpdateCall& call);

/// Whether the sequences are long enough for kernels that work on many tokens at once.
constexpr bool has_long_runs(std::int64_t rows, std::int64_t sequences) { return rows >= 32 * sequences; }

/// 1, 2 or 4. Dividing a head costs a second kernel, which only a long run of tokens repays.
int blocks_per_head(std::int64_t rows, std::int64_t sequences, std::int64_t heads, const GpuInfo& gpu);

void update_whole_heads(const rwkv::StateUpdateCall& call);
void update_chunks(const rwkv::StateUpdateCall& call);

/// Each sequence has one token, and the parameters start on multiples of 16 bytes.
void update_one_token(const rwkv::StateUpdateCall& call);

/// With 2 or 4 blocks for each head. `workspace` holds `split_update_bytes`.
void update_divided_heads(const rwkv::StateUpdateCall& call, int blocks_per_head, void* workspace);

/// For the call's `stepped` sequences, and for the others.
void delta_net_steps(const DeltaNetCall& call);
void delta_net_chunks(const DeltaNetCall& call);

}  // namespace halfbyte::cuda
