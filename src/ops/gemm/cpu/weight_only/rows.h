// The two ends of a linear layer: rows of x into blocks, and accumulators into rows of y.
#pragma once

#include "device/cpu/vectors.h"

namespace halfbyte::cpu {
namespace {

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

inline std::int64_t prepare_scratch_floats(const PanelLayout& layout) {
  return 2 * (layout.blocks * layout.block_columns + kBlockColumns);
}

HALFBYTE_INLINE void fill_block(FloatBlock& block, const float* x, int columns) {
  Floats sums{};
  for (int c = 0; c < columns; c += kLanes) {
    store(block.values + c, load<Floats>(x + c));
    sums += load<Floats>(x + c);
  }
  block.sum = sum_of_lanes(sums);
}

HALFBYTE_INLINE void fill_block(Int8Block& block, const float* x, int columns) {
  // The floor keeps 1 / scale finite.
  Floats magnitudes = broadcast(0x1p-119F);
  Floats invalid{};
  for (int c = 0; c < columns; c += kLanes) {
    magnitudes = larger(magnitudes, Floats(load<Words>(x + c) & 0x7FFFFFFF));
    invalid += load<Floats>(x + c) * 0.0F;
  }
  // Rounded up to 11 bits, the scale has an exact product with a 16-bit scale of the weights.
  const float ideal = largest_lane(magnitudes) * (1.0F / 127);
  const auto scale = std::bit_cast<float>((std::bit_cast<std::uint32_t>(ideal) + 0x1FFFU) & ~0x1FFFU);
  const float factor = 1 / scale;
  // A NaN or an infinity has no integer. It makes the sum NaN, and with it the whole row of y.
  Floats sums = invalid;
  for (int c = 0; c < columns; c += kLanes) {
    const Ints rounded = round_to_ints(load<Floats>(x + c) * factor);
    store_bytes(block.values + c, rounded);
    sums += as_floats(rounded);
  }
  block.scale = scale;
  block.sum = sum_of_lanes(sums);
}

/// Normalizes, reorders and rounds row `row` of the tile. `scratch` holds `prepare_scratch_floats`.
template <class Block>
void prepare_row(const PackedWeights& weights, const GemmCall& call, const RowTile& tile, int row,
                 float* scratch) {
  const PanelLayout& layout = weights.layout;
  const std::int64_t inputs = layout.format.in_features;
  const std::int64_t columns = layout.blocks * layout.block_columns;
  float* x = scratch + kLanes;
  read_row(call.x, (tile.first_row + row) * call.x.strides[0], inputs, x, columns);
  if (call.norm_weight) {
    rms_norm(x, inputs, static_cast<const float*>(call.norm_weight.data), call.norm_epsilon);
  }
  if (!weights.input_order.empty()) {
    x[-1] = 0;  // What a padding column reads.
    float* ordered = x + columns;
    for (const std::int32_t input : weights.input_order) *ordered++ = x[input];
    x += columns;
    std::fill(ordered, x + columns, 0.0F);
  }
  Block* block = static_cast<Block*>(tile.blocks) + row;
  for (std::int64_t c = 0; c < columns; c += layout.block_columns, block += tile.rows) {
    if (layout.block_columns == kBlockColumns) {
      fill_block(*block, x + c, kBlockColumns);
    } else {
      fill_block(*block, x + c, kBlockColumns / 2);
    }
  }
}

/// Applies the bias and the epilogue to the accumulators of a tile and a panel, and stores them. Each step
/// takes all rows, so that the long chains of SiLU overlap.
HALFBYTE_INLINE void finish_tile(const PackedWeights& weights, const GemmCall& call, const RowTile& tile,
                                 std::int64_t panel, float* accumulators) {
  const int elements = tile.rows * kPanelChannels;
  int width = kPanelChannels;
  std::int64_t first = panel * kPanelChannels;
  std::int64_t count = std::min<std::int64_t>(kPanelChannels, weights.layout.format.out_features - first);
  for (int i = 0; !weights.sum_factors.empty() && i < elements; i += kLanes) {
    store(accumulators + i,
          load<Floats>(accumulators + i) * load<Floats>(&weights.sum_factors[first + i % kPanelChannels]));
  }
  for (int i = 0; call.epilogue.row_scales && i < elements; i += kLanes) {
    const float scale =
        static_cast<const float*>(call.epilogue.row_scales.data)[tile.first_row + i / kPanelChannels];
    store(accumulators + i, load<Floats>(accumulators + i) * scale);
  }
  for (int i = 0; !weights.bias.empty() && i < elements; i += kLanes) {
    store(accumulators + i,
          load<Floats>(accumulators + i) + load<Floats>(&weights.bias[first + i % kPanelChannels]));
  }
  if (call.epilogue.nonlinearity == Nonlinearity::swiglu) {
    for (int i = 0; i < elements; i += 2 * kLanes) {
      const auto a = load<Floats>(accumulators + i);
      const auto b = load<Floats>(accumulators + i + kLanes);
      store(accumulators + i / 2,
            gated(call.epilogue.gating, shuffle<alternate_lane<0>>(a, b), shuffle<alternate_lane<1>>(a, b)));
    }
    width /= 2;
    first /= 2;
    count /= 2;
  }
  for (std::int64_t row = tile.first_row; row < tile.first_row + tile.rows; ++row, accumulators += width) {
    if (const TensorView& operand = epilogue_operand(call.epilogue)) {
      const std::int64_t start = row * operand.strides[0] + first;
      alignas(kLineBytes) float padded[kPanelChannels];
      if (count < kPanelChannels) read_row(operand, start, count, padded, kPanelChannels);
      for (int c = 0; c < kPanelChannels; c += kLanes) {
        const Floats other = count < kPanelChannels ? load<Floats>(padded + c)
                                                    : load_floats(operand.data, operand.dtype, start + c);
        const auto z = load<Floats>(accumulators + c);
        store(accumulators + c, call.epilogue.residual ? other + z : gated(call.epilogue.gating, other, z));
      }
    }
    write_row(call.y, row * call.y.strides[0] + first, count, accumulators);
  }
}

}  // namespace
}  // namespace halfbyte::cpu
