// One chunk of a panel times the same chunk of a slab's rows.
//
// Lanes are channels, and activations are broadcast. Each GEMM adds to the panel's sums [rows, 32], and
// does the same to an element whatever the tile's size.
#pragma once

#include "device/cpu/vectors.h"

namespace halfbyte::cpu {
namespace {

inline constexpr int kChannels = kPanelChannels;

#define HALFBYTE_FOR_TILE \
  HALFBYTE_UNROLL for (int r = 0; r < kRows; ++r) HALFBYTE_UNROLL for (int v = 0; v < kVectors; ++v)

/// `weights` is [columns, 32], for the columns of the chunk from `first`.
struct FloatGemm {
  /// With nothing to unpack, twelve sums fit in sixteen registers.
  static constexpr int kTileRows = std::max(kFloatTileRows, 12 / kTileVectors);

  template <int kRows, int kVectors>
  HALFBYTE_INLINE void add(const RowChunk* x, int channel, float* sums) const {
    Floats dots[kRows][kVectors] = {};
    for (std::int64_t k = 0; k < columns; ++k) {
      HALFBYTE_FOR_TILE {
        const auto weight = load<Floats>(weights + k * kChannels + channel + v * kLanes);
        dots[r][v] = multiply_add(weight, broadcast(x[r].floats[first + k]), dots[r][v]);
      }
    }
    HALFBYTE_FOR_TILE {
      float* sum = sums + r * kChannels + v * kLanes;
      store(sum, load<Floats>(sum) + dots[r][v]);
    }
  }

  const float* weights;
  int first;
  int columns;
};

/// A chunk of weights as small unsigned bytes.
struct WeightBytes {
  const std::uint32_t* words;  ///< [columns / 4, 32]
  const float* scales;         ///< [blocks, 32]
  int columns;
};

/// The blocks of `ChunkLayout` are short enough for `NibbleSums`.
template <int kBlockColumns>
struct BlockGemm {
  static constexpr int kTileRows = kInt8TileRows;

  template <int kRows, int kVectors>
  HALFBYTE_INLINE void add(const RowChunk* x, int channel, float* sums) const {
    const std::uint32_t* words = weights.words + channel;
    const float* scales = weights.scales + channel;
    for (std::int64_t block = 0; block < weights.columns / kBlockColumns; ++block, scales += kChannels) {
      NibbleSums dots[kRows][kVectors] = {};
      HALFBYTE_UNROLL
      for (int k = 0; k < kBlockColumns; k += 4, words += kChannels) {
        HALFBYTE_FOR_TILE {
          const Words four = Words{} + load<std::uint32_t>(x[r].bytes + block * kBlockColumns + k);
          dots[r][v] = dot_nibbles(dots[r][v], load<Words>(words + v * kLanes), four);
        }
      }
      HALFBYTE_FOR_TILE {
        const Floats dot = as_floats(total(dots[r][v]) + x[r].corrections[block]);
        const Floats scale = load<Floats>(scales + v * kLanes) * x[r].scales[block];
        float* sum = sums + r * kChannels + v * kLanes;
        store(sum, multiply_add(dot, scale, load<Floats>(sum)));
      }
    }
  }

  WeightBytes weights;
};

/// `weights` is a panel's own memory. The sums are int32.
struct ByteGemm {
  static constexpr int kTileRows = kInt8TileRows;

  template <int kRows, int kVectors>
  HALFBYTE_INLINE void add(const RowChunk* x, int channel, float* sums) const {
    Ints dots[kRows][kVectors] = {};
    const std::byte* words = weights + 4 * channel;
    for (std::int64_t k = 0; k < columns; k += 4, words += 4 * kChannels) {
      prefetch_ahead(words, kVectors * sizeof(Words));
      HALFBYTE_FOR_TILE {
        dots[r][v] = dot_bytes(dots[r][v], load<Words>(words + v * sizeof(Words)),
                               Words{} + load<std::uint32_t>(x[r].bytes + k));
      }
    }
    HALFBYTE_FOR_TILE {
      float* sum = sums + r * kChannels + v * kLanes;
      store(sum, load<Ints>(sum) + (dots[r][v] + x[r].corrections[0]));
    }
  }

  const std::byte* weights;
  int columns;
};

#undef HALFBYTE_FOR_TILE

/// Rows that fill no tile go one by one, with a wider chunk of channels.
template <class Gemm>
[[gnu::noinline]] void add_gemm(const Gemm gemm, const RowChunk* x, int rows, float* __restrict sums) {
  constexpr int kWide = std::min(kChannels / kLanes, 4);
  int row = 0;
  for (; row + Gemm::kTileRows <= rows; row += Gemm::kTileRows) {
    for (int c = 0; c < kChannels; c += kTileVectors * kLanes)
      gemm.template add<Gemm::kTileRows, kTileVectors>(x + row, c, sums + row * kChannels + c);
  }
  for (; row < rows; ++row) {
    for (int c = 0; c < kChannels; c += kWide * kLanes)
      gemm.template add<1, kWide>(x + row, c, sums + row * kChannels + c);
  }
}

}  // namespace
}  // namespace halfbyte::cpu
