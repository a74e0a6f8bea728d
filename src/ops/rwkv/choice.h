// Which GPU kernel runs an RWKV-7 operator: pure functions of the problem and the card.
#pragma once

#include <cstdint>

#include "core/runtime.h"
#include "halfbyte/rwkv_ops.h"

namespace halfbyte::rwkv {

/// Each row reads its own weights, a tenth or so of all. Beyond this the dense product is about as fast.
inline constexpr std::int64_t kMaxSparseRows = 4;

enum class ProductKernel { few_rows, tiles, wgmma };

/// The few-row kernel reads the weights again for every 16 rows. That pays only while tiles would leave most
/// of the card idle, and cannot divide K.
ProductKernel product_kernel(const ProductsCall& call, const GpuInfo& gpu);

/// The blocks that divide K in the wgmma kernel: a power of two.
int product_splits(const ProductsCall& call, const GpuInfo& gpu);

/// Whether the call is a decode step, with the types and alignment of a model's.
bool takes_one_token_kernel(const TokenShiftCall& call);
bool takes_one_token_kernel(const StateUpdateCall& call);

/// 1, 2 or 4. Dividing a head costs a second kernel, which only a long run of tokens repays.
int blocks_per_head(std::int64_t rows, std::int64_t sequences, std::int64_t heads, const GpuInfo& gpu);

}  // namespace halfbyte::rwkv
