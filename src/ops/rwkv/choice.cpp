#include "ops/rwkv/choice.h"

#include "core/rwkv_operands.h"

namespace halfbyte::rwkv {

bool takes_few_row_kernel(const ProductsCall& call, const GpuInfo& gpu) {
  const std::int64_t rows = call.products[0].x.shape[0];
  std::int64_t tiles = 0;
  for (int i = 0; i < call.count; ++i) tiles += ceil_div(call.products[i].y.shape[1], kGpuTileSize);
  return call.batch_invariant || rows <= 16 || (rows <= kGpuTileSize && 4 * tiles < gpu.multiprocessors);
}

int blocks_per_head(std::int64_t rows, std::int64_t sequences, std::int64_t heads, const GpuInfo& gpu) {
  constexpr std::int64_t kLeastTokens = 32;
  if (rows < kLeastTokens * sequences) return 1;
  const std::int64_t room = gpu.multiprocessors / (sequences * heads);
  return room >= 4 ? 4 : room >= 2 ? 2 : 1;
}

}  // namespace halfbyte::rwkv
