#pragma once

#include <array>
#include <cstddef>

#include "ops/gemm/cuda/weight_only/tile_layout.h"

namespace halfbyte::cuda {

/// Finds one channel's share of packed tiles that are on the host.
class PackedChannel {
 public:
  PackedChannel(const TileLayout& layout, const std::byte* tiles, std::int64_t channel)
      : layout_(layout),
        panel_(tiles + layout.tile_offset(channel / kTileChannels, 0)),
        channel_(static_cast<int>(channel % kTileChannels)) {
    for (int column = 0; column < kTileColumns; ++column)
      bits_[column] = code_bit(layout.bits, channel_, column);
  }

  const TileLayout& layout() const { return layout_; }
  int unit() const { return code_unit(layout_.bits, channel_); }

  const std::byte* tile_of(std::int64_t column) const {
    return panel_ + column / kTileColumns * layout_.tile_bytes();
  }

  /// Where the column's code begins in that tile.
  unsigned bit_of(std::int64_t column) const { return bits_[column % kTileColumns]; }

  /// `group` counts within the tile of `column`.
  const std::byte* parameter(Plane plane, std::int64_t column, int group) const {
    return tile_of(column) + layout_.parameter_byte(plane, group, channel_);
  }

 private:
  TileLayout layout_;
  const std::byte* panel_;
  int channel_;
  std::array<unsigned, kTileColumns> bits_{};
};

}  // namespace halfbyte::cuda
