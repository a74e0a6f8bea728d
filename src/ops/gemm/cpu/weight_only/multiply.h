// A tile of rows times a panel of weights.
//
// Lanes are channels, and activations are broadcast. Each block is summed on its own, with the zero taken
// off exactly, then scaled and added to the row's total. Every tile size does the same operations on an
// element in the same order, so its bits do not depend on the batch.
#pragma once

#include "ops/gemm/cpu/weight_only/rows.h"

namespace halfbyte::cpu {
namespace {

inline constexpr int kPanelVectors = kPanelChannels / kLanes;

/// The sums that are kept in registers: a few rows by a chunk of a panel.
template <int kTileRows, class Vector = Floats>
struct Accumulators {
  static constexpr int kRows = kTileRows;
  static constexpr int kVectors = kRows == 1 ? std::min(kPanelVectors, 4) : kTileVectors;
  Vector at[kRows][kVectors] = {};
};

#define HALFBYTE_FOR_ROWS HALFBYTE_UNROLL for (int r = 0; r < kRows; ++r)
#define HALFBYTE_FOR_VECTORS HALFBYTE_UNROLL for (int v = 0; v < Accumulators<kRows>::kVectors; ++v)

HALFBYTE_INLINE Words load_words(const std::byte* codes, int vector) {
  return load<Words>(codes + vector * sizeof(Words));
}

/// An E2M1 code is looked up as the integer that is twice its value, plus this zero.
inline constexpr int kE2m1Zero = 12;
inline constexpr std::uint8_t kE2m1Integers[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

/// Four columns of each word as unsigned bytes. Words of 4-bit codes have two such halves.
template <Element kElement>
HALFBYTE_INLINE Words code_bytes(Words words, int half) {
  if constexpr (kElement == Element::int8) return words;
  const Words nibbles = (words >> 4 * half) & 0x0F0F0F0F;
  return kElement == Element::e2m1 ? look_up_bytes(kE2m1Integers, nibbles) : nibbles;
}

/// The sum of code * x over one block of E4M3 codes, in units of `float_code_unit`.
template <int kRows>
HALFBYTE_INLINE Accumulators<kRows> e4m3_block_gemm(const std::byte* codes, const FloatBlock* x,
                                                    int columns) {
  using SignedHalves = std::int16_t __attribute__((vector_size(sizeof(Halves))));
  constexpr int kPairRowBytes = kPanelChannels * word_bytes(Element::e4m3);
  Accumulators<kRows> sums;
  for (int c = 0; c < columns; c += 2, codes += kPairRowBytes) {
    prefetch_ahead(codes, kPairRowBytes);
    HALFBYTE_UNROLL
    for (int i = 0; i < 2; ++i) {
      HALFBYTE_FOR_VECTORS {
        // The code goes to the upper byte, and then all but its sign move down by one bit.
        const Halves code = load<Halves>(codes + v * sizeof(Halves)) << (8 - 8 * i);
        const Floats weight = float16_to_floats(Halves(SignedHalves(code) >> 1) & 0xBF80);
        HALFBYTE_FOR_ROWS sums.at[r][v] = multiply_add(weight, broadcast(x[r].values[c + i]), sums.at[r][v]);
      }
    }
  }
  return sums;
}

/// The sum of (code - zero) * x over one block.
template <Element kElement, int kRows>
HALFBYTE_INLINE Accumulators<kRows> block_gemm(const std::byte* codes, const Floats* zeros,
                                               const FloatBlock* x, int columns) {
  if constexpr (kElement == Element::e4m3) return e4m3_block_gemm<kRows>(codes, x, columns);
  constexpr int kBits = bits_of(kElement);
  // Under the exponent of 2^23 a code is the float 2^23 + code.
  constexpr float kBase = 0x1p23F;
  constexpr int kWordColumns = 32 / kBits;
  Accumulators<kRows> sums;
  for (int c = 0; c < columns; c += kWordColumns, codes += kWordRowBytes) {
    prefetch_ahead(codes, kWordRowBytes);
    HALFBYTE_UNROLL
    for (int i = 0; i < kWordColumns; ++i) {
      HALFBYTE_FOR_VECTORS {
        const Words code = kElement == Element::e2m1
                               ? (code_bytes<kElement>(load_words(codes, v), i / 4) >> i % 4 * 8) & 0xFF
                               : (load_words(codes, v) >> (i % 4 * 8 + i / 4 * 4)) & ((1U << kBits) - 1);
        const Floats weight = Floats(code | Words(broadcast(kBase))) - (zeros[v] + kBase);
        HALFBYTE_FOR_ROWS sums.at[r][v] = multiply_add(weight, broadcast(x[r].values[c + i]), sums.at[r][v]);
      }
    }
  }
  return sums;
}

/// Adds the products of one row of words, whose first column is `column`.
template <Element kElement, int kRows, class Dots>
HALFBYTE_INLINE void add_dots(Dots& dots, const std::byte* block, const Int8Block* x, int column) {
  constexpr int kBits = bits_of(kElement);
  const std::byte* codes = block + column * kBits / 32 * kWordRowBytes;
  prefetch_ahead(codes, kWordRowBytes);
  HALFBYTE_UNROLL
  for (int half = 0; half < 8 / kBits; ++half) {
    Words operands[Accumulators<kRows>::kVectors];
    HALFBYTE_FOR_VECTORS operands[v] = code_bytes<kElement>(load_words(codes, v), half);
    HALFBYTE_FOR_ROWS {
      const Words four = Words{} + load<std::uint32_t>(x[r].values + column + 4 * half);
      HALFBYTE_FOR_VECTORS {
        if constexpr (kBits == 4) {
          dots.at[r][v] = dot_nibbles(dots.at[r][v], operands[v], four);
        } else {
          dots.at[r][v] = dot_bytes(dots.at[r][v], operands[v], four);
        }
      }
    }
  }
}

template <Element kElement, int kRows>
HALFBYTE_INLINE Accumulators<kRows> block_gemm(const std::byte* codes, const Floats* zeros,
                                               const Int8Block* x, int columns) {
  constexpr bool kNarrowSums = kElement == Element::int4;
  Accumulators<kRows, std::conditional_t<kNarrowSums, NibbleSums, Ints>> dots;
  if constexpr (kElement == Element::e2m1) {
    // Its integers reach 24, so narrow sums hold only half a block.
    for (int c = 0; c < columns; c += kBlockColumns / 2) {
      Accumulators<kRows, NibbleSums> half;
      add_dots<kElement, kRows>(half, codes, x, c);
      add_dots<kElement, kRows>(half, codes, x, c + 8);
      HALFBYTE_FOR_ROWS HALFBYTE_FOR_VECTORS dots.at[r][v] += total(half.at[r][v]);
    }
  } else if constexpr (kNarrowSums) {
    HALFBYTE_UNROLL
    for (int c = 0; c < kBlockColumns; c += 8) {
      if (c == kBlockColumns / 2 && c == columns) break;  // A block is whole or half.
      add_dots<kElement, kRows>(dots, codes, x, c);
    }
  } else {
    for (int c = 0; c < columns; c += 4) add_dots<kElement, kRows>(dots, codes, x, c);
  }
  // All of these are integers below 2^24, so float32 is exact.
  Accumulators<kRows> sums;
  HALFBYTE_FOR_ROWS HALFBYTE_FOR_VECTORS {
    Floats dot;
    if constexpr (kNarrowSums) {
      dot = as_floats(total(dots.at[r][v]));
    } else {
      dot = as_floats(dots.at[r][v]);
    }
    sums.at[r][v] = multiply_add(-zeros[v], broadcast(x[r].sum), dot);
  }
  return sums;
}

HALFBYTE_INLINE Floats scale_of(const FloatBlock& /*block*/) { return broadcast(1); }
HALFBYTE_INLINE Floats scale_of(const Int8Block& block) { return broadcast(block.scale); }

template <Element kElement, class Activations>
struct Quantized {
  using Block = Activations;

  template <int kRows>
  HALFBYTE_INLINE static Accumulators<kRows> multiply(const PanelLayout& layout, const std::byte* panel,
                                                      int channel, const Block* x) {
    constexpr int kVectors = Accumulators<kRows>::kVectors;
    constexpr int kMiddle = kElement == Element::e2m1 ? kE2m1Zero : 1 << (bits_of(kElement) - 1);
    constexpr std::int64_t kWordBytes = word_bytes(kElement);
    const ZeroKind kind = layout.format.zero_kind;
    Accumulators<kRows> totals;
    for (std::int64_t left = layout.blocks; left > 0; left -= layout.group_blocks) {
      Floats scales[kVectors];
      Floats zeros[kVectors];
      const std::byte* header = panel;
      prefetch_ahead(header, 2 * kLineBytes);
      HALFBYTE_FOR_VECTORS {
        scales[v] = load_floats(header, layout.scale_dtype, channel + v * kLanes);
        zeros[v] = kind == ZeroKind::integer
                       ? load_floats(header, layout.scale_dtype, kPanelChannels + channel + v * kLanes)
                       : broadcast(kind == ZeroKind::symmetric ? kMiddle : 0);
      }
      panel += layout.header_bytes;
      const std::int64_t blocks = std::min<std::int64_t>(left, layout.group_blocks);
      for (std::int64_t b = 0; b < blocks; ++b, panel += layout.block_bytes, x += kRows) {
        const auto sums =
            block_gemm<kElement, kRows>(panel + channel * kWordBytes, zeros, x, layout.block_columns);
        HALFBYTE_FOR_ROWS HALFBYTE_FOR_VECTORS {
          totals.at[r][v] = multiply_add(sums.at[r][v], scales[v] * scale_of(x[r]), totals.at[r][v]);
        }
      }
      if (kind != ZeroKind::offset) continue;
      for (const Block* row = x - blocks * kRows; row < x; row += kRows) {
        HALFBYTE_FOR_VECTORS {
          const Floats offsets =
              load_floats(header, layout.scale_dtype, kPanelChannels + channel + v * kLanes);
          HALFBYTE_FOR_ROWS {
            totals.at[r][v] =
                multiply_add(offsets, broadcast(row[r].sum) * scale_of(row[r]), totals.at[r][v]);
          }
        }
      }
    }
    return totals;
  }
};

template <DType kDType>
struct Dense {
  using Block = FloatBlock;

  template <int kRows>
  HALFBYTE_INLINE static Accumulators<kRows> multiply(const PanelLayout& layout, const std::byte* panel,
                                                      int channel, const Block* x) {
    constexpr int kColumnBytes = kPanelChannels * size_of(kDType);
    Accumulators<kRows> totals;
    for (std::int64_t b = 0; b < layout.blocks; ++b, x += kRows) {
      Accumulators<kRows> sums;
      HALFBYTE_PRAGMA(GCC unroll 2)
      for (int c = 0; c < kBlockColumns; ++c, panel += kColumnBytes) {
        prefetch_ahead(panel, kColumnBytes);
        HALFBYTE_FOR_VECTORS {
          const Floats weight = load_floats(panel, kDType, channel + v * kLanes);
          HALFBYTE_FOR_ROWS sums.at[r][v] = multiply_add(weight, broadcast(x[r].values[c]), sums.at[r][v]);
        }
      }
      HALFBYTE_FOR_ROWS HALFBYTE_FOR_VECTORS totals.at[r][v] += sums.at[r][v];
    }
    return totals;
  }
};

/// Writes accumulators [tile.rows, kPanelChannels], with the instance for the tile's size.
template <class Weights, int kRows>
void multiply_tile(const PanelLayout& layout, const std::byte* panel, const RowTile& tile,
                   float* accumulators) {
  if constexpr (kRows > 1) {
    if (tile.rows < kRows) return multiply_tile<Weights, kRows - 1>(layout, panel, tile, accumulators);
  }
  const auto* x = static_cast<const typename Weights::Block*>(tile.blocks);
  for (int channel = 0; channel < kPanelChannels; channel += Accumulators<kRows>::kVectors * kLanes) {
    const Accumulators<kRows> totals = Weights::template multiply<kRows>(layout, panel, channel, x);
    HALFBYTE_FOR_ROWS HALFBYTE_FOR_VECTORS {
      store(&accumulators[r * kPanelChannels + channel + v * kLanes], totals.at[r][v]);
    }
  }
}

#undef HALFBYTE_FOR_ROWS
#undef HALFBYTE_FOR_VECTORS

template <class Block, int kRows>
void multiply_panel(const PackedWeights& weights, const GemmCall& call, const RowTile& tile,
                    std::int64_t panel) {
  const WeightFormat& format = weights.layout.format;
  auto* multiply = format.bits() == 4 ? multiply_tile<Quantized<Element::int4, Block>, kRows>
                                      : multiply_tile<Quantized<Element::int8, Block>, kRows>;
  if (format.element == Element::e2m1) multiply = multiply_tile<Quantized<Element::e2m1, Block>, kRows>;
  if constexpr (std::is_same_v<Block, FloatBlock>) {
    if (format.element == Element::e4m3) multiply = multiply_tile<Quantized<Element::e4m3, Block>, kRows>;
    if (format.element == Element::float32) multiply = multiply_tile<Dense<DType::float32>, kRows>;
    if (format.element == Element::float16) multiply = multiply_tile<Dense<DType::float16>, kRows>;
    if (format.element == Element::bfloat16) multiply = multiply_tile<Dense<DType::bfloat16>, kRows>;
  }
  alignas(kLineBytes) float accumulators[kRows * kPanelChannels];
  multiply(weights.layout, weights.panel(panel), tile, accumulators);
  finish_tile(weights, call, tile, panel, accumulators);
}

}  // namespace
}  // namespace halfbyte::cpu
