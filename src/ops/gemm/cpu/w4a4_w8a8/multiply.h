// A panel times a slab. Each chunk of 4-bit weights is expanded once, to bytes or floats, for all the rows.
#pragma once

#include "ops/gemm/cpu/w4a4_w8a8/load.h"
#include "ops/gemm/cpu/w4a4_w8a8/tiles.h"

namespace halfbyte::cpu {
namespace {

/// Some columns of one panel of 4-bit weights.
struct PanelChunk {
  /// Writes [columns / 4, 32] words of integers plus `weight_bias`.
  HALFBYTE_INLINE void expand_to_bytes(std::uint32_t* to) const {
    const PanelLayout& layout = panels.packed.layout;
    const std::byte* from = panels.codes_at(panel, first);
    const bool e2m1 = panels.type == CodeType::e2m1;
    const auto group_size = static_cast<int>(layout.format.group_size);
    for (int k = 0; k < columns; k += 8, from += 4 * kChannels, to += 2 * kChannels) {
      if (k > 0 && (k & (group_size - 1)) == 0) {
        prefetch_ahead(from, kLineBytes);
        from += layout.header_bytes;
      }
      prefetch_ahead(from, 4 * kChannels);
      HALFBYTE_UNROLL
      for (int i = 0; i < 2 * kChannels; i += kLanes) {
        const auto codes =
            SignedBytes((load<Words>(from + i % kChannels * 4) >> (i / kChannels * 4)) & 0x0F0F0F0F);
        store(to + i, e2m1 ? doubled_e2m1(codes) + std::int8_t{weight_bias(CodeType::e2m1)} : codes);
      }
    }
  }

  /// Writes the scales of those integers, [columns / block_columns, 32].
  HALFBYTE_INLINE void expand_scales(int block_columns, float* to) const {
    const int group_bits = std::countr_zero<std::uint32_t>(group_size_of(panels.type, 0));
    for (int k = 0; k < columns; k += block_columns, to += kChannels) {
      const std::byte* header = panels.packed.group(panel, (first + k) >> group_bits);
      for (int c = 0; c < kChannels; c += kLanes) {
        store(to + c, load_floats(header, panels.packed.layout.scale_dtype, c) * step_of(panels.type));
      }
    }
  }

  const ResidualPanels& panels;
  std::int64_t panel;
  std::int64_t first;
  int columns;
};

/// Writes [columns, 32]. `fp8_factors` is null on the float compute type.
inline void bytes_to_floats(const WeightBytes& bytes, int block_columns, int bias, const float* fp8_factors,
                            float* to) {
  for (int k = 0; k < bytes.columns; k += 4) {
    const float* scales = bytes.scales + k / block_columns * kChannels;
    for (int c = 0; c < kChannels; c += kLanes) {
      const auto word = load<Words>(bytes.words + k / 4 * kChannels + c);
      auto scale = load<Floats>(scales + c);
      if (fp8_factors != nullptr) scale *= load<Floats>(fp8_factors + c);
      HALFBYTE_UNROLL
      for (int i = 0; i < 4; ++i) {
        const Floats weight = as_floats(Ints((word >> 8 * i) & 255) - bias) * scale;
        store(to + (k + i) * kChannels + c,
              fp8_factors != nullptr ? Minifloat<CodeType::e4m3>::nearest(weight) : weight);
      }
    }
  }
}

inline void add_residual(const SvdqPanels& weights, const Slab& slab, std::int64_t panel, float* sums) {
  const ResidualPanels& residual = *weights.residual;
  const ChunkLayout layout(weights.format);
  alignas(kLineBytes) std::uint32_t words[RowChunk::kBytes / 4 * kChannels];
  alignas(kLineBytes) float scales[RowChunk::kBytes / 16 * kChannels];
  alignas(kLineBytes) float floats[RowChunk::kFloats * kChannels];
  const RowChunk* x = slab.chunks;
  for (std::int64_t k = 0; k < residual.columns; k += layout.columns, x += slab.rows) {
    const auto columns = static_cast<int>(std::min<std::int64_t>(layout.columns, residual.columns - k));
    WeightBytes bytes{words, scales, columns};
    if (residual.type != CodeType::int8) {
      const PanelChunk chunk{residual, panel, k, columns};
      chunk.expand_to_bytes(words);
      chunk.expand_scales(layout.block_columns, scales);
    } else if (layout.floats) {
      bytes.words = reinterpret_cast<const std::uint32_t*>(residual.codes_at(panel, k));
      std::fill_n(scales, kChannels, 1.0F);  // The one scale is among the channel's factors.
    } else {
      add_gemm(ByteGemm{residual.codes_at(panel, k), columns}, x, slab.rows, sums);
      continue;
    }
    if (!layout.floats) {
      if (layout.block_columns == 16) add_gemm(BlockGemm<16>{bytes}, x, slab.rows, sums);
      if (layout.block_columns == 32) add_gemm(BlockGemm<32>{bytes}, x, slab.rows, sums);
      if (layout.block_columns == 64) add_gemm(BlockGemm<64>{bytes}, x, slab.rows, sums);
      continue;
    }
    const float* fp8_factors =
        residual.fp8_factors.empty() ? nullptr : &residual.fp8_factors[panel * kChannels];
    bytes_to_floats(bytes, layout.block_columns, weight_bias(residual.type), fp8_factors, floats);
    add_gemm(FloatGemm{floats, 0, columns}, x, slab.rows, sums);
  }
}

/// Each 16 ranks are summed on their own, so those that are left out change nothing.
inline void add_low_rank(const SvdqPanels& weights, const GemmCall& call, const Slab& slab,
                         std::int64_t panel, float* sums) {
  constexpr int kRanks = LowRank::kRanksPerScale;
  const LowRankPanels& low_rank = weights.low_rank;
  const RowChunk* x = slab.chunks + ChunkLayout(weights.format).residual_chunks * slab.rows;
  alignas(kLineBytes) float up[kRanks * kChannels];
  for (int r = 0; r < low_rank.padded_rank; r += kRanks) {
    if (!call.rank_scales.empty() && call.rank_scales[r / kRanks] == 0) continue;
    read_row(low_rank.up.data(), weights.format.dtype, (panel * low_rank.padded_rank + r) * kChannels,
             kRanks * kChannels, up, 0);
    add_gemm(FloatGemm{up, r % RowChunk::kFloats, kRanks}, x + r / RowChunk::kFloats * slab.rows, slab.rows,
             sums);
  }
}

inline void multiply(const SvdqPanels& weights, const GemmCall& call, const Slab& slab, std::int64_t panel) {
  const ResidualPanels& residual = *weights.residual;
  alignas(kLineBytes) float sums[kSlabRows * kChannels];
  std::memset(sums, 0, slab.rows * kChannels * sizeof(float));
  add_residual(weights, slab, panel, sums);
  for (int c = 0; c < kChannels; c += kLanes) {
    const std::int64_t n = panel * kChannels + c;
    const auto factors = load<Floats>(&residual.factors[n]);
    const auto bias = load<Floats>(&residual.bias[n]);
    const bool integers = residual.type == CodeType::int8 && weights.format.takes_codes();
    const Ints zero_sums = integers ? load<Ints>(&residual.zero_sums[n]) : Ints{};
    for (int r = 0; r < slab.rows; ++r) {
      float* at = sums + r * kChannels + c;
      const Floats sum = integers ? as_floats(load<Ints>(at) - zero_sums) : load<Floats>(at);
      store(at, multiply_add(sum * factors, broadcast(slab.row_scales[r]), bias));
    }
  }
  add_low_rank(weights, call, slab, panel, sums);
  for (int r = 0; r < slab.rows; ++r) {
    std::memcpy(slab.z + r * slab.z_stride + panel * kChannels, sums + r * kChannels,
                kChannels * sizeof(float));
  }
}

}  // namespace
}  // namespace halfbyte::cpu
