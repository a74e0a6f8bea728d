#include "cpu/products.h"

#include "cpu/kernels.h"
#include "cpu/threads.h"

namespace halfbyte::cpu {

void product(const ProductCall& call, const Kernels& kernels) {
  const std::int64_t row_tiles = ceil_div(call.rows, kProductTileRows);
  const std::int64_t tiles = row_tiles * ceil_div(call.columns, kProductTileColumns);
  parallel_for(call.batch * tiles, 64 * call.inputs + 2000, [&](std::int64_t begin, std::int64_t end) {
    thread_local Scratch memory;
    auto* scratch = memory.get<TileParameters>(call.groups);
    // Tiles that read the same codes follow each other.
    for (std::int64_t i = begin; i < end; ++i) {
      const ProductTile tile{i / tiles, i % row_tiles * kProductTileRows,
                             i % tiles / row_tiles * kProductTileColumns};
      kernels.product(call, tile, scratch);
    }
  });
}

}  // namespace halfbyte::cpu
