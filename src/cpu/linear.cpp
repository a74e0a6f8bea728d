// Cuts a product into work for the threads. Rows are taken in slabs whose prepared form stays in the L2
// cache; each thread multiplies its own panels by all tiles of the slab.
#include "cpu/linear.h"

#include <algorithm>

#include "core/arithmetic.h"
#include "cpu/threads.h"

namespace halfbyte::cpu {
namespace {

constexpr std::int64_t kSlabBytes = 384 << 10;

/// With fewer, fetching the weights once for each slab would take longer than the arithmetic.
constexpr std::int64_t kLeastSlabTiles = 8;

void multiply_slab(const PackedWeights& weights, const LinearCall& call, const LinearKernels& kernels,
                   std::int64_t first_row, std::int64_t rows) {
  const PanelLayout& layout = weights.layout;
  const std::int64_t row_bytes = layout.blocks * kernels.block_bytes;
  thread_local Scratch slab_memory;
  auto* slab = slab_memory.get<std::byte>(rows * row_bytes);

  // Tiles are as even as they can be: a short one would unpack all weights for few rows.
  const std::int64_t tiles = ceil_div(rows, kernels.tile_rows);
  const auto tile = [&](std::int64_t index) {
    const std::int64_t begin = rows * index / tiles;
    return RowTile{slab + begin * row_bytes, first_row + begin,
                   static_cast<int>(rows * (index + 1) / tiles - begin)};
  };

  const std::int64_t tile_blocks = rows / tiles * layout.blocks;
  parallel_for(tiles, 24 * tile_blocks, [&](std::int64_t begin, std::int64_t end) {
    thread_local Scratch row_memory;
    auto* scratch = row_memory.get<float>(prepare_scratch_floats(layout));
    for (std::int64_t index = begin; index < end; ++index) {
      const RowTile part = tile(index);
      for (int row = 0; row < part.rows; ++row) kernels.prepare(weights, call, part, row, scratch);
    }
  });

  const std::int64_t cycles = layout.panel_bytes / 12 + 8 * tile_blocks;
  parallel_for(layout.panels * tiles, cycles, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) kernels.multiply(weights, call, tile(i % tiles), i / tiles);
  });
}

}  // namespace

void linear(const PackedWeights& weights, const LinearCall& call, const Kernels& kernels, Route route) {
  const LinearKernels& chosen = route == Route::int8 ? kernels.int8 : kernels.floating;
  const std::int64_t rows = call.x.shape[0];
  const std::int64_t tile_bytes = weights.layout.blocks * chosen.block_bytes * chosen.tile_rows;
  const std::int64_t slabs =
      ceil_div(rows, std::max(kLeastSlabTiles, kSlabBytes / tile_bytes) * chosen.tile_rows);
  const std::int64_t slab_rows = round_up(ceil_div(rows, slabs), chosen.tile_rows);
  for (std::int64_t first = 0; first < rows; first += slab_rows) {
    multiply_slab(weights, call, chosen, first, std::min(slab_rows, rows - first));
  }
}

}  // namespace halfbyte::cpu
