// Cuts a GEMM into work for the threads. Rows are taken in slabs whose prepared form stays in the L2
// cache; each thread multiplies its own panels by all tiles of the slab.
#include "ops/gemm/cpu/weight_only/gemm.h"
#include <algorithm>
#include <utility>
#include "core/arithmetic.h"

// What follows is compiled for one instruction set.
#include "ops/gemm/cpu/weight_only/multiply.h"

namespace halfbyte::cpu {
namespace {

constexpr std::int64_t kSlabBytes = 384 << 10;

/// With fewer, fetching the weights once for each slab would take longer than the arithmetic.
constexpr std::int64_t kLeastSlabTiles = 8;

/// Consecutive rows that one matrix multiplies.
struct Run {
  const PackedWeights* weights;
  std::int64_t first_row;
  std::int64_t rows;
};

/// The runs share two parallel loops, so that all threads work even if each matrix is small.
template <class Block, int kTileRows>
void multiply_slab(std::span<const Run> runs, const GemmCall& call) {
  struct Tile {
    const PackedWeights* weights;
    RowTile rows;
    std::int64_t first_of_run;
    std::int64_t tiles_of_run;
  };
  const PanelLayout& layout = runs.front().weights->layout;
  const std::int64_t first_row = runs.front().first_row;
  const std::int64_t rows = runs.back().first_row + runs.back().rows - first_row;
  const std::int64_t row_bytes = layout.blocks * sizeof(Block);
  thread_local Scratch slab_memory;
  thread_local Scratch tile_memory;
  auto* slab = slab_memory.get<std::byte>(rows * row_bytes);
  auto* tiles = tile_memory.get<Tile>(rows);

  // Tiles are as even as they can be: a short one would unpack all weights for few rows.
  std::int64_t count = 0;
  for (const Run& run : runs) {
    const std::int64_t parts = ceil_div(run.rows, kTileRows);
    for (std::int64_t i = 0; i < parts; ++i) {
      const std::int64_t begin = run.first_row + run.rows * i / parts;
      const auto height = static_cast<int>(run.first_row + run.rows * (i + 1) / parts - begin);
      tiles[count + i] = {run.weights, {slab + (begin - first_row) * row_bytes, begin, height}, count, parts};
    }
    count += parts;
  }

  const std::int64_t tile_blocks = rows / count * layout.blocks;
  parallel_for(count, 24 * tile_blocks, [&](std::int64_t begin, std::int64_t end) {
    thread_local Scratch row_memory;
    auto* scratch = row_memory.get<float>(prepare_scratch_floats(layout));
    for (const Tile& tile : std::span(tiles + begin, tiles + end)) {
      for (int row = 0; row < tile.rows.rows; ++row)
        prepare_row<Block>(*tile.weights, call, tile.rows, row, scratch);
    }
  });

  // Work is numbered by run, then by panel, then by tile.
  const std::int64_t cycles = layout.panel_bytes / 12 + 8 * tile_blocks;
  parallel_for(layout.panels * count, cycles, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) {
      const Tile& any = tiles[i / layout.panels];
      const std::int64_t within = i - any.first_of_run * layout.panels;
      multiply_panel<Block, kTileRows>(*any.weights, call,
                                       tiles[any.first_of_run + within % any.tiles_of_run].rows,
                                       within / any.tiles_of_run);
    }
  });
}

template <class Block, int kTileRows>
void multiply_slabs(std::span<const PackedWeights> matrices, const GemmCall& call) {
  constexpr std::size_t kMostRuns = 64;
  const std::int64_t tile_bytes = matrices[0].layout.blocks * sizeof(Block) * kTileRows;
  const std::int64_t most_rows = std::max(kLeastSlabTiles, kSlabBytes / tile_bytes) * kTileRows;
  const auto* starts = static_cast<const std::int32_t*>(call.row_starts.data);
  Run runs[kMostRuns];
  std::size_t count = 0;
  for (std::size_t i = 0; i < matrices.size(); ++i) {
    const std::int64_t begin = call.row_starts ? starts[i] : 0;
    const std::int64_t end = call.row_starts ? starts[i + 1] : call.x.shape[0];
    if (begin == end) continue;
    const std::int64_t slab_rows =
        round_up(ceil_div(end - begin, ceil_div(end - begin, most_rows)), kTileRows);
    for (std::int64_t first = begin; first < end; first += slab_rows) {
      const std::int64_t rows = std::min(slab_rows, end - first);
      if (count == kMostRuns || (count > 0 && first + rows - runs[0].first_row > most_rows))
        multiply_slab<Block, kTileRows>({runs, std::exchange(count, 0)}, call);
      runs[count++] = {&matrices[i], first, rows};
    }
  }
  if (count > 0) multiply_slab<Block, kTileRows>({runs, count}, call);
}

}  // namespace

void HALFBYTE_ISA::weight_only_gemm(std::span<const PackedWeights> matrices, const GemmCall& call,
                                    bool int8) {
  int8 ? multiply_slabs<Int8Block, kInt8TileRows>(matrices, call)
       : multiply_slabs<FloatBlock, kFloatTileRows>(matrices, call);
}

}  // namespace halfbyte::cpu

HALFBYTE_END_SIMD
