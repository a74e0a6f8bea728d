// The GPU kernels, and the choice among them: pure functions of the problem and the card.
#pragma once

#include "core/arithmetic.h"
#include "ops/dense_gemm/dense_gemm.h"

namespace halfbyte::rwkv {

/// The rows and the columns that a GPU block takes of a GEMM with many rows.
inline constexpr int kGpuTileSize = 128;
inline constexpr int kMaxDenseSplits = 8;  ///< The most blocks that divide the K of such a tile.

enum class DenseKernel { few_rows, tiles, wgmma };

/// The few-row kernel reads the weights again for every 16 rows. That pays only while tiles would leave most
/// of the card idle, and cannot divide K.
DenseKernel dense_kernel(const ProductsCall& call, const GpuInfo& gpu);

/// The blocks that divide K in the wgmma kernel: a power of two.
int dense_splits(const ProductsCall& call, const GpuInfo& gpu);

}  // namespace halfbyte::rwkv

namespace halfbyte::cuda {

void launch_few_rows(const rwkv::ProductsCall& call);
void launch_dense_mma(const rwkv::ProductsCall& call);

/// Hopper only. `splits` blocks divide K.
void launch_dense_wgmma(const rwkv::ProductsCall& call, int splits);

}  // namespace halfbyte::cuda
