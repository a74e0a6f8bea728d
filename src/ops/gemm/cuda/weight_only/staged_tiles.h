// Weights on their way to the tile layout: the host stages them, and a kernel packs them.
//
// A staged tile has its codes as a plain [16, 128] matrix of bytes, or of 16-bit floats if it is dense. Its
// parameters follow as the packed tile has them. Staged tiles are in the order of the packed ones.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "halfbyte/device.h"
#include "ops/gemm/cuda/weight_only/tile_layout.h"

namespace halfbyte::cuda {

/// The sizes and offsets of staged tiles are those of packed tiles with wider codes.
HALFBYTE_HOST_DEVICE constexpr TileLayout staged_layout(TileLayout layout) {
  if (layout.bits < 8) layout.bits = 8;
  return layout;
}

/// Writes one channel's share of the staged tiles. `channel` counts from the panel at `staged`.
class StagedChannel {
 public:
  StagedChannel(const TileLayout& layout, std::byte* staged, std::int64_t channel)
      : layout_(staged_layout(layout)),
        panel_(staged + layout_.tile_offset(channel / kTileChannels, 0)),
        channel_(static_cast<int>(channel % kTileChannels)) {}

  int channel() const { return channel_; }

  void set_codes(const void* codes, std::int64_t columns) const {
    const std::int64_t bytes = columns * layout_.bits / 8;
    const std::int64_t row_bytes = code_bytes(layout_.bits) / kTileChannels;
    std::byte* to = panel_ + channel_ * row_bytes;
    for (std::int64_t done = 0; done < bytes; done += row_bytes, to += layout_.tile_bytes())
      std::memcpy(to, static_cast<const std::byte*>(codes) + done, std::min(row_bytes, bytes - done));
  }

  /// `group` counts within the tile that has `column`.
  std::byte* parameter(Plane plane, std::int64_t column, int group) const {
    return panel_ + column / kTileColumns * layout_.tile_bytes() +
           layout_.parameter_byte(plane, group, channel_);
  }

 private:
  TileLayout layout_;
  std::byte* panel_;
  int channel_;
};

/// Queues the packing of `count` tiles. `staged` may be the host memory of `Runtime::allocate_staging`.
void pack_tiles(Device device, Stream stream, const TileLayout& layout, const std::byte* staged,
                std::int64_t count, std::byte* tiles);

}  // namespace halfbyte::cuda
