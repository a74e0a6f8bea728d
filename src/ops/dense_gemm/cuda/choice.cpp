#include "ops/dense_gemm/cuda/kernels.h"

#include <algorithm>
#include <array>
#include <bit>
#include <span>

#include "core/tensor_checks.h"

namespace halfbyte::rwkv {
namespace {

std::span<const Product> products_of(const ProductsCall& call) {
  return std::span(call.products).first(call.count);
}

std::int64_t tiles_of(const ProductsCall& call) {
  std::int64_t tiles = 0;
  for (const Product& product : products_of(call))
    tiles += ceil_div(product.y.shape[0], kGpuTileSize) * ceil_div(product.y.shape[1], kGpuTileSize);
  return tiles;
}

/// Whether TMA can read a 16-bit matrix.
bool copies_in_bulk(const TensorView& matrix) {
  return ops::starts_on_16_bytes(matrix) && matrix.shape[1] > 0 &&
         (matrix.shape[0] == 1 || (matrix.strides[0] % 8 == 0 && matrix.strides[0] >= matrix.shape[1]));
}

}  // namespace

DenseKernel dense_kernel(const ProductsCall& call, const GpuInfo& gpu) {
  const std::int64_t rows = call.products[0].x.shape[0];
  if (call.batch_invariant || rows <= 16) return DenseKernel::few_rows;
  const bool plain = std::ranges::all_of(products_of(call), [](const Product& product) {
    return product.before == Nonlinearity::none && copies_in_bulk(product.x) &&
           copies_in_bulk(product.weight);
  });
  if (gpu.hopper_kernels && plain && call.order == WeightOrder::out_in) return DenseKernel::wgmma;
  return rows <= kGpuTileSize && 4 * tiles_of(call) < gpu.multiprocessors ? DenseKernel::few_rows
                                                                          : DenseKernel::tiles;
}

int dense_splits(const ProductsCall& call, const GpuInfo& gpu) {
  constexpr std::int64_t kLeastInputs = 256;
  const std::int64_t tiles = std::max<std::int64_t>(tiles_of(call), 1);
  std::int64_t most = std::min<std::int64_t>(2 * gpu.multiprocessors / tiles, kMaxDenseSplits);
  for (const Product& product : products_of(call)) most = std::min(most, product.x.shape[1] / kLeastInputs);
  return static_cast<int>(std::bit_floor<std::uint64_t>(std::max<std::int64_t>(most, 1)));
}

}  // namespace halfbyte::rwkv
