// One chunk of a panel times the same chunk of a slab's rows.
//
// Lanes are channels, and activations are broadcast. Each product adds to the panel's sums [rows, 32], and
// does the same to an element whatever the tile's size.
#pragma once

#include "cpu/simd/vectors.h"

namespace halfbyte::cpu {
namespace {
namespace scaled {

inline constexpr int kChannels = ResidualPanels::kChannels;

#define HALFBYTE_FOR_TILE \
  HALFBYTE_UNROLL for (int r = 0; r < kRows; ++r) HALFBYTE_UNROLL for (int v = 0; v < kVectors; ++v)

/// `weights` is [columns, 32], for the columns of the chunk from `first`.
struct FloatProduct {
  static constexpr int kTileRows = 6;

  template <int kRows, int kVectors>
  HALFBYTE_INLINE void add(const RowChunk* x, int channel, float* sums) const {
    Floats dots[kRows][kVectors] = {};
    for (int k = 0; k < columns; ++k) {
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

/// `weights` is [columns / 4, 32] words of small unsigned bytes, and `scales` is [blocks, 32]. The blocks of
/// `ChunkLayout` are short enough for `NibbleSums`.
struct BlockProduct {
  static constexpr int kTileRows = 6;

  template <int kRows, int kVectors>
  HALFBYTE_INLINE void add(const RowChunk* x, int channel, float* sums) const {
    for (int k = 0, block = 0; k < columns; ++block) {
      NibbleSums dots[kRows][kVectors] = {};
      const int end = k + block_columns;
      do {
        HALFBYTE_FOR_TILE {
          const auto codes = load<Words>(weights + k / 4 * kChannels + channel + v * kLanes);
          dots[r][v] = dot_nibbles(dots[r][v], codes, Words{} + load<std::uint32_t>(x[r].bytes + k));
        }
        k += 4;
      } while (k < end);
      HALFBYTE_FOR_TILE {
        const Floats scale =
            load<Floats>(scales + block * kChannels + channel + v * kLanes) * x[r].scales[block];
        float* sum = sums + r * kChannels + v * kLanes;
        store(sum,
              multiply_add(as_floats(total(dots[r][v]) + x[r].corrections[block]), scale, load<Floats>(sum)));
      }
    }
  }

  const std::uint32_t* weights;
  const float* scales;
  int columns;
  int block_columns;
};

/// `weights` is a panel's own memory. The sums are int32.
struct ByteProduct {
  static constexpr int kTileRows = 4;

  template <int kRows, int kVectors>
  HALFBYTE_INLINE void add(const RowChunk* x, int channel, float* sums) const {
    Ints dots[kRows][kVectors] = {};
    const std::byte* words = weights + 4 * channel;
    for (int k = 0; k < columns; k += 4, words += 4 * kChannels) {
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

/// Rows that fill no tile go one by one, with a wider strip of channels.
template <class Product>
[[gnu::noinline]] void add_product(const Product product, const RowChunk* x, int rows, float* sums) {
  constexpr int kWide = std::min(kChannels / kLanes, 4);
  int row = 0;
  for (; row + Product::kTileRows <= rows; row += Product::kTileRows) {
    for (int c = 0; c < kChannels; c += 2 * kLanes)
      product.template add<Product::kTileRows, 2>(x + row, c, sums + row * kChannels + c);
  }
  for (; row < rows; ++row) {
    for (int c = 0; c < kChannels; c += kWide * kLanes)
      product.template add<1, kWide>(x + row, c, sums + row * kChannels + c);
  }
}

}  // namespace scaled
}  // namespace
}  // namespace halfbyte::cpu
