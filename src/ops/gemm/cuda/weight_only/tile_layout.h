// The one layout of weights on a GPU. It serves mma.sync and wgmma, which take the same A fragments.
//
// A tile is 16 channels by 128 columns. The tiles of 16 channels follow each other along K, and those panels
// follow each other along N. A tile holds its codes, then its group parameters.
//
// Codes: lane 4g + t owns channels 2g and 2g + 1 (tensor core rows g and g + 8), and in each step of 16
// columns the columns 2t, 2t + 1, 2t + 8 and 2t + 9. Its steps are packed one after another into 16-byte
// vectors, and the 32 lanes' vectors are interleaved, so that a warp reads them without bank conflicts.
//
// Parameters: 16-bit values [group][plane][channel]. The planes are the scales, then the zeros unless the
// matrix is symmetric, then the offsets if it has them. unpack.cuh explains their units.
//
// Float codes fill the same words with their bits in another order, and two scales of E2M1 codes share one
// 16-bit value: see float_codes.h.
#pragma once

#include <cstdint>

#include "core/arithmetic.h"
#include "weights/format.h"

namespace halfbyte::cuda {

inline constexpr int kTileChannels = 16;
inline constexpr int kTileColumns = 128;
inline constexpr int kStepColumns = 16;  ///< One tensor core instruction, and the smallest group.

enum class Plane { scales, zeros, offsets };
inline constexpr int kPlaneBytes = kTileChannels * 2;  ///< For one group.

/// A code is used where it lies within its 16-bit half of a register. That makes it worth this many units.
HALFBYTE_HOST_DEVICE constexpr int code_unit(int bits, int channel) {
  return bits == 4 && channel % 2 == 1 ? 16 : 1;
}

/// The position of a code's lowest bit in its tile.
HALFBYTE_HOST_DEVICE constexpr int code_bit(int bits, int channel, int column) {
  const int lane = channel / 2 * 4 + column % 8 / 2;
  const int fragment_register = channel % 2 + column % 16 / 8 * 2;
  const int registers_per_word = 16 / bits;
  const int word = (column / kStepColumns * 4 + fragment_register) / registers_per_word;
  const int within_word = column % 2 * 16 + fragment_register % registers_per_word * bits;
  return ((word / 4 * 32 + lane) * 4 + word % 4) * 32 + within_word;
}

HALFBYTE_HOST_DEVICE constexpr int code_bytes(int bits) { return kTileChannels * kTileColumns * bits / 8; }

/// The groups that the kernels take. Each float format has one main loop, made for its usual groups.
constexpr int smallest_group(Element element) {
  return element == Element::e4m3 ? kTileColumns / 2 : kStepColumns;
}
constexpr int largest_group(Element element) {
  return element == Element::e2m1 ? 2 * kStepColumns : kTileColumns;
}

struct TileLayout {
  int bits;    ///< 4, 8, or 16 for dense weights.
  int groups;  ///< In a tile: 1, 2, 4 or 8. With E2M1 codes, pairs of groups: 2 or 4.
  int planes;  ///< 0 for dense weights.
  int channel_tiles;
  int k_blocks;
  bool float_codes = false;

  /// `format` is in kernel groups, from `smallest_group` to `largest_group`.
  static constexpr TileLayout of(const WeightFormat& format) {
    const auto channel_tiles = static_cast<int>(ceil_div(format.out_features, kTileChannels));

    const auto k_blocks = static_cast<int>(ceil_div(format.columns(), kTileColumns));
    if (format.dense()) return {16, 1, 0, channel_tiles, k_blocks};
    const int planes = format.zero_kind == ZeroKind::symmetric ? 1
                       : format.zero_kind == ZeroKind::integer ? 2
                                                               : 3;
    const auto groups = static_cast<int>(kTileColumns / format.group_size);
    return {format.bits(), format.element == Element::e2m1 ? groups / 2 : groups,
            planes,        channel_tiles,
            k_blocks,      format.float_codes()};
  }

  friend constexpr bool operator==(const TileLayout&, const TileLayout&) = default;

  HALFBYTE_HOST_DEVICE constexpr bool has(Plane plane) const { return static_cast<int>(plane) < planes; }
  HALFBYTE_HOST_DEVICE constexpr int columns() const { return k_blocks * kTileColumns; }
  HALFBYTE_HOST_DEVICE constexpr int group_bytes() const { return planes * kPlaneBytes; }
  HALFBYTE_HOST_DEVICE constexpr int tile_bytes() const { return code_bytes(bits) + groups * group_bytes(); }

  /// Within a tile.
  HALFBYTE_HOST_DEVICE constexpr int parameter_byte(Plane plane, int group, int channel) const {
    return code_bytes(bits) + group * group_bytes() + static_cast<int>(plane) * kPlaneBytes + channel * 2;
  }

  HALFBYTE_HOST_DEVICE constexpr std::int64_t tile_offset(std::int64_t channel_tile, int k_block) const {
    return (channel_tile * k_blocks + k_block) * tile_bytes();
  }
  HALFBYTE_HOST_DEVICE constexpr std::int64_t bytes() const { return tile_offset(channel_tiles, 0); }
};

}  // namespace halfbyte::cuda
