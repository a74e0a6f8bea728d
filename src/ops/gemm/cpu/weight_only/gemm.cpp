// Cuts a GEMM into work for the threads. Rows are taken in slabs whose prepared form stays in the L2
// cache; each thread multiplies its own panels by all tiles of the slab.
#include "ops/gemm/cpu/weight_only/gemm.h"
#include <algorithm>
#include "core/arithmetic.h"

// What follows is compiled for one instruction set.
#include "ops/gemm/cpu/weight_only/multiply.h"

namespace halfbyte::cpu {
namespace {

constexpr std::int64_t kSlabBytes = 384 << 10;

/// With fewer, fetching the weights once for each slab would take longer than the arithmetic.
constexpr std::int64_t kLeastSlabTiles = 8;

template <class Block, int kTileRows>
void multiply_slab(const PackedWeights& weights, const GemmCall& call, std::int64_t first_row,
                   std::int64_t rows) {
  const PanelLayout& layout = weights.layout;
  const std::int64_t row_bytes = layout.blocks * sizeof(Block);
  thread_local Scratch slab_memory;
  auto* slab = slab_memory.get<std::byte>(rows * row_bytes);

  // Tiles are as even as they can be: a short one would unpack all weights for few rows.
  const std::int64_t tiles = ceil_div(rows, kTileRows);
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
      for (int row = 0; row < part.rows; ++row) prepare_row<Block>(weights, call, part, row, scratch);
    }
  });

  const std::int64_t cycles = layout.panel_bytes / 12 + 8 * tile_blocks;
  parallel_for(layout.panels * tiles, cycles, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i)
      multiply_panel<Block, kTileRows>(weights, call, tile(i % tiles), i / tiles);
  });
}

template <class Block, int kTileRows>
void multiply_slabs(const PackedWeights& weights, const GemmCall& call) {
  const std::int64_t rows = call.x.shape[0];
  const std::int64_t tile_bytes = weights.layout.blocks * sizeof(Block) * kTileRows;
  const std::int64_t slabs = ceil_div(rows, std::max(kLeastSlabTiles, kSlabBytes / tile_bytes) * kTileRows);
  const std::int64_t slab_rows = round_up(ceil_div(rows, slabs), kTileRows);
  for (std::int64_t first = 0; first < rows; first += slab_rows) {
    multiply_slab<Block, kTileRows>(weights, call, first, std::min(slab_rows, rows - first));
  }
}

}  // namespace

void HALFBYTE_ISA::weight_only_gemm(const PackedWeights& weights, const GemmCall& call, bool int8) {
  int8 ? multiply_slabs<Int8Block, kInt8TileRows>(weights, call)
       : multiply_slabs<FloatBlock, kFloatTileRows>(weights, call);
}

}  // namespace halfbyte::cpu

HALFBYTE_END_SIMD
