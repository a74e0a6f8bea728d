// The launchers of the RWKV-7 kernels. Calls are checked and have at least one row.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/rwkv_operands.h"
#include "cuda/common/launch.h"

namespace halfbyte::cuda {

void layer_norm(const rwkv::LayerNormCall& call);
void token_shift(const rwkv::TokenShiftCall& call);
void shift_one_token(const rwkv::TokenShiftCall& call);

void few_row_products(const rwkv::ProductsCall& call);
void tiled_products(const rwkv::ProductsCall& call);

/// Hopper only. `splits` blocks divide K.
void wgmma_products(const rwkv::ProductsCall& call, int splits);

void update_whole_heads(const rwkv::StateUpdateCall& call);

/// Each sequence has one token, and the parameters start on multiples of 16 bytes.
void update_one_token(const rwkv::StateUpdateCall& call);

/// With 2 or 4 blocks for each head. `workspace` holds `split_update_bytes`.
void update_divided_heads(const rwkv::StateUpdateCall& call, int blocks_per_head, void* workspace);

/// `workspace` holds `sparse_mix_bytes`.
void sparse_channel_mix(const rwkv::InputRows& weights, const rwkv::ChannelMixCall& call, void* workspace);
std::size_t sparse_mix_bytes(const rwkv::InputRows& weights, std::int64_t rows);

/// x = max(x, 0)^2 / row_scales[row], with scales of 1 unless a square would overflow.
void square_positive(const TensorView& x, float* row_scales, Stream stream);

void add(const TensorView& x, const TensorView& y, const TensorView& out, Stream stream);
void advance(const TensorView& counters, std::int32_t amount, Stream stream);

}  // namespace halfbyte::cuda
