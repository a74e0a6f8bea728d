#include "ops/rwkv/choice.h"

#include <algorithm>
#include <array>
#include <bit>
#include <span>

#include "core/rwkv_operands.h"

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

bool starts_on_vector(const TensorView& tensor) {
  return reinterpret_cast<std::uintptr_t>(tensor.data) % 16 == 0;
}

/// Whether the copy engine can read a 16-bit matrix.
bool copies_in_bulk(const TensorView& matrix) {
  return starts_on_vector(matrix) && matrix.shape[1] > 0 &&
         (matrix.shape[0] == 1 || (matrix.strides[0] % 8 == 0 && matrix.strides[0] >= matrix.shape[1]));
}

}  // namespace

ProductKernel product_kernel(const ProductsCall& call, const GpuInfo& gpu) {
  const std::int64_t rows = call.products[0].x.shape[0];
  if (call.batch_invariant || rows <= 16) return ProductKernel::few_rows;
  const bool plain = std::ranges::all_of(products_of(call), [](const Product& product) {
    return product.before == Activation::none && copies_in_bulk(product.x) && copies_in_bulk(product.weight);
  });
  if (gpu.hopper_kernels && plain && call.order == WeightOrder::out_in) return ProductKernel::wgmma;
  return rows <= kGpuTileSize && 4 * tiles_of(call) < gpu.multiprocessors ? ProductKernel::few_rows
                                                                          : ProductKernel::tiles;
}

int product_splits(const ProductsCall& call, const GpuInfo& gpu) {
  constexpr std::int64_t kLeastInputs = 256;
  const std::int64_t tiles = std::max<std::int64_t>(tiles_of(call), 1);
  std::int64_t most = std::min<std::int64_t>(2 * gpu.multiprocessors / tiles, kMaxProductSplits);
  for (const Product& product : products_of(call)) most = std::min(most, product.x.shape[1] / kLeastInputs);
  return static_cast<int>(std::bit_floor<std::uint64_t>(std::max<std::int64_t>(most, 1)));
}

bool takes_one_token_kernel(const TokenShiftCall& call) {
  constexpr std::int64_t kMostRows = 64;
  const auto in_quads = [](const TensorView& tensor, DType dtype) {
    return tensor.dtype == dtype && starts_on_vector(tensor) &&
           (tensor.rank == 1 || tensor.strides[0] % 4 == 0);
  };
  const auto is_plain = [&](const TensorView& tensor) { return in_quads(tensor, DType::float32); };
  const Norm& norm = call.norm;
  const DType dtype = call.outs[0].dtype;
  return norm.x.shape[0] == call.batch.sequences && call.batch.sequences <= kMostRows &&
         norm.x.shape[1] % 4 == 0 && !norm.residual && !norm.sum && dtype != DType::float32 &&
         std::ranges::all_of(std::array{norm.x, norm.weight, norm.bias, call.shift}, is_plain) &&
         std::ranges::all_of(std::span(call.mixes).first(call.count), is_plain) &&
         std::ranges::all_of(std::span(call.outs).first(call.count),
                             [&](const TensorView& out) { return in_quads(out, dtype); });
}

bool takes_one_token_kernel(const StateUpdateCall& call) {
  return call.out.shape[0] == call.batch.sequences &&
         std::ranges::all_of(std::array{&call.w0, &call.a0, &call.k_k, &call.k_a, &call.r_k,
                                        &call.norm_weight, &call.norm_bias},
                             [](const TensorView* parameter) { return starts_on_vector(*parameter); });
}

int blocks_per_head(std::int64_t rows, std::int64_t sequences, std::int64_t heads, const GpuInfo& gpu) {
  constexpr std::int64_t kLeastTokens = 32;
  if (rows < kLeastTokens * sequences) return 1;
  const std::int64_t room = gpu.multiprocessors / (sequences * heads);
  return room >= 4 ? 4 : room >= 2 ? 2 : 1;
}

}  // namespace halfbyte::rwkv
