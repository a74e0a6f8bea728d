// What each instruction set provides: single-threaded pieces of the operators. They are written once, in
// simd/, and compiled for each vector layer of isa/.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "core/operands.h"
#include "cpu/packed_weights.h"
#include "cpu/products.h"
#include "cpu/rwkv.h"

namespace halfbyte::cpu {

/// How activations meet the weights.
enum class Route { floating, int8 };

struct FloatBlock {
  float values[kBlockColumns];
  float sum;
};

/// Stands for values * scale.
struct Int8Block {
  std::int8_t values[kBlockColumns];
  float scale;
  float sum;  ///< Of the integers.
};

/// A few consecutive rows of x, ready for the kernels. Their blocks are interleaved: block b of row r is
/// number b * rows + r.
struct RowTile {
  void* blocks;
  std::int64_t first_row;
  int rows;
};

struct LinearKernels {
  int tile_rows;  ///< The most rows in a RowTile.
  int block_bytes;

  /// Normalizes, reorders and rounds row `row` of the tile. `scratch` holds `prepare_scratch_floats`.
  void (*prepare)(const PackedWeights&, const LinearCall&, const RowTile&, int row, float* scratch);

  /// Multiplies a tile by a panel, and stores that part of y.
  void (*multiply)(const PackedWeights&, const LinearCall&, const RowTile&, std::int64_t panel);
};

inline std::int64_t prepare_scratch_floats(const PanelLayout& layout) {
  return 2 * (layout.blocks * layout.block_columns + kBlockColumns);
}

inline constexpr int kMaxHeadSize = 512;
inline constexpr int kMaxTileQueries = 48;

/// One KV head of consecutive new tokens that share a page. `first` is a row of the call.
struct TokenRun {
  int sequence;
  int kv_head;
  int first;
  int count;
};

/// Consecutive queries of one sequence that share a KV head, counted by token and then by query head.
struct QueryTile {
  int sequence;
  int kv_head;
  int first;
  int count;
};

inline constexpr int kAttendScratchFloats = (kPageTokens + 3 * kMaxTileQueries) * kMaxHeadSize;

struct ScaledKernels;

struct Kernels {
  const char* name;
  LinearKernels floating;
  LinearKernels int8;

  void (*append)(const AttentionCall&, const TokenRun&);

  /// Writes the tile's part of `out`. `scratch` holds `kAttendScratchFloats`.
  void (*attend)(const AttentionCall&, const QueryTile&, float* scratch);

  /// Ignores NaN; minus infinity if there is nothing else.
  float (*maximum)(const float* values, std::int64_t count);

  /// The exclusive or of all 32-bit words in `lines` cache lines of 64 bytes.
  std::uint32_t (*read_lines)(const std::byte* data, std::int64_t lines);

  /// Writes a tile of `quantized_matmul`. `scratch` has an entry for each group.
  void (*product)(const ProductCall&, const ProductTile&, TileParameters* scratch);

  RwkvKernels rwkv;
  const ScaledKernels* scaled;
};

/// The sets that this processor can run, fastest first.
std::span<const Kernels* const> available_kernels();

inline const Kernels& best_kernels() { return *available_kernels().front(); }

// Data, not functions, so that no code of an instruction set runs before the processor has been asked.
extern const Kernels kPortableKernels;
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512Kernels;
extern const Kernels kNeonKernels;

}  // namespace halfbyte::cpu
