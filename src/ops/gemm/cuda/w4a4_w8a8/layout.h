// Where the weights of an SVDQuant or W8A8 layer lie on a GPU, and how its GEMM is cut into tiles.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/arithmetic.h"
#include "device/cuda/tile_scheduler.h"
#include "ops/act_quant/cuda/layout.h"
#include "ops/gemm/call.h"

namespace halfbyte::cuda::act_quant {

inline constexpr int kTileTokens = 128;
inline constexpr int kTileChannels = 256;
inline constexpr int kTileWarps = 8;  ///< Each holds 16 tokens of all channels.

/// The row that holds a channel, and also the channel that a row holds.
HALFBYTE_HOST_DEVICE constexpr int stored_row(int channel) {
  return (channel & ~30) | (channel & 6) << 2 | (channel & 24) >> 2;
}

/// Padding holds zeros.
struct WeightLayout {
  CodeType type;
  int rows;     ///< Of codes and of `up`, in the order of `stored_row`.
  int columns;  ///< Integer codes are two's complement; of two nibbles, the low one comes first.

  /// Of the arrays that go by channel. A tile may start at any run, and reads all its channels.
  HALFBYTE_HOST_DEVICE constexpr int channels() const { return rows + kTileChannels; }
  HALFBYTE_HOST_DEVICE constexpr int row_bytes() const { return columns * bits_of(type) / 8; }

  /// 4-bit codes have float16 scales [groups(), channels()].
  HALFBYTE_HOST_DEVICE constexpr int group_size() const { return type == CodeType::e2m1 ? 16 : 64; }
  HALFBYTE_HOST_DEVICE constexpr int groups() const {
    return bits_of(type) == 8 ? 0 : columns / group_size();
  }

  static constexpr WeightLayout of(const LinearFormat& format) {
    return {format.weight_type(), static_cast<int>(round_up(format.out_features, kRunChannels)),
            static_cast<int>(round_up(format.in_features, 128))};
  }
};

/// The part of the output that a block computes at one time. It may have no tokens.
struct Tile {
  int token_tile;
  int channel_tile;
  int first_token;
  int end_token;
  int first_channel;
  int end_channel;
};

/// No tile crosses from one batch item to the next, or crosses the channel `seam`.
struct Tiling {
  int tokens;
  int item_tokens;
  int channels;
  int seam;  ///< A multiple of `kRunChannels`.

  HALFBYTE_HOST_DEVICE constexpr int item_tiles() const { return ceil_div(item_tokens, kTileTokens); }
  HALFBYTE_HOST_DEVICE constexpr int token_tiles() const { return tokens / item_tokens * item_tiles(); }
  HALFBYTE_HOST_DEVICE constexpr int channel_tiles() const {
    return ceil_div(seam, kTileChannels) + ceil_div(channels - seam, kTileChannels);
  }

  // A tile gives one split of the next layer's down projection. The last few give one for each half, so that
  // they can be halved without changing a bit. There is no `seam` then.
  HALFBYTE_HOST_DEVICE constexpr int first_fine_tile() const { return std::max(channel_tiles() - 4, 0); }
  HALFBYTE_HOST_DEVICE constexpr int projection_split(int channel) const {
    return std::max(channel / kTileChannels, channel / (kTileChannels / 2) - first_fine_tile());
  }

  /// A `token_tile` past the last is empty.
  HALFBYTE_HOST_DEVICE constexpr Tile tile(int token_tile, int channel_tile) const {
    const int past_seam = channel_tile - ceil_div(seam, kTileChannels);
    const int channel = past_seam < 0 ? channel_tile * kTileChannels : seam + past_seam * kTileChannels;
    const int end_channel = std::min(channel + kTileChannels, past_seam < 0 ? seam : channels);
    if (token_tile >= token_tiles()) return {token_tile, channel_tile, 0, 0, channel, end_channel};
    const int item_start = token_tile / item_tiles() * item_tokens;
    const int token = item_start + token_tile % item_tiles() * kTileTokens;
    return {token_tile, channel_tile, token, std::min(token + kTileTokens, item_start + item_tokens),
            channel,    end_channel};
  }
};

/// The tasks of the persistent clusters, in order: tiles, or halves of them. Where the last round would leave
/// half of the clusters idle, its tiles are halved along their channels.
struct TileTasks {
  TileScheduler scheduler;  ///< Its token tiles are those of a whole cluster.
  int cluster_blocks;
  int whole_tiles;  ///< The first tasks.

  /// Channel tiles before `first_halvable` stay whole.
  static constexpr TileTasks of(const Tiling& tiling, int stages, int cluster_blocks, int clusters,
                                int first_halvable) {
    constexpr int kBandTiles = 16;
    const TileScheduler scheduler{tiling.channel_tiles(), ceil_div(tiling.token_tiles(), cluster_blocks),
                                  kBandTiles / cluster_blocks, stages, 1};
    const int last_round = scheduler.tiles() % clusters;
    bool halves = 2 * last_round <= clusters;
    for (int i = 1; halves && first_halvable > 0 && i <= last_round; ++i)
      halves = scheduler.tile(scheduler.tiles() - i).channel_tile >= first_halvable;
    return {scheduler, cluster_blocks, scheduler.tiles() - (halves ? last_round : 0)};
  }

  HALFBYTE_HOST_DEVICE constexpr int count() const { return 2 * scheduler.tiles() - whole_tiles; }
  HALFBYTE_HOST_DEVICE constexpr bool halved(int task) const { return task >= whole_tiles; }

  /// Of one block of the cluster.
  HALFBYTE_HOST_DEVICE constexpr Tile tile(const Tiling& tiling, int task, int block) const {
    const OutputTile shared = scheduler.tile(halved(task) ? (task + whole_tiles) / 2 : task);
    Tile tile = tiling.tile(shared.token_tile * cluster_blocks + block, shared.channel_tile);
    if (!halved(task)) return tile;
    tile.first_channel += (task - whole_tiles) % 2 * (kTileChannels / 2);
    tile.end_channel = std::min(tile.end_channel, tile.first_channel + kTileChannels / 2);
    // The second half of a narrow tile is empty.
    return tile.first_channel < tile.end_channel ? tile : Tile{};
  }
};

}  // namespace halfbyte::cuda::act_quant
