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
  /// The token tiles of a band. A wide band takes new weights slowly, which leaves time to widen them.
  static constexpr int kBandTiles = 16;
  static constexpr int kWideBandTiles = 40;

  TileScheduler scheduler;  ///< Its token tiles are those of a whole cluster.
  int cluster_blocks;
  int whole_tiles;  ///< The first tasks.

  /// Channel tiles before `first_halvable` stay whole.
  static constexpr TileTasks of(const Tiling& tiling, int stages, int cluster_blocks, int clusters,
                                int first_halvable, int band_tiles = kBandTiles) {
    const TileScheduler scheduler{tiling.channel_tiles(), ceil_div(tiling.token_tiles(), cluster_blocks),
                                  band_tiles / cluster_blocks, stages, 1};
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

/// Which channel tiles of 4-bit weights a kernel widens before the GEMM, and which the GEMM does itself. In
/// each round of its tasks it widens `round_tiles` more, and no task needs a tile of its own round.
struct ExpansionPlan {
  int early_tiles = 0;
  int late_tiles = 0;
  int round_tiles = 0;

  static constexpr ExpansionPlan all_early(const WeightLayout& layout) {
    return {ceil_div(layout.rows, kTileChannels)};
  }

  /// For a tiling without a seam.
  static constexpr ExpansionPlan of(const TileTasks& tasks, int clusters, int kBlocksPerTile = 22) {
    // So many blocks widen one tile in about half of a round, however long its rows are.
    const TileScheduler& scheduler = tasks.scheduler;
    const int band = std::min(scheduler.band_tiles, scheduler.token_tiles);
    const int pace =
        std::min(ceil_div(clusters, band), ceil_div(clusters * tasks.cluster_blocks, kBlocksPerTile));
    int early = 0;
    for (int round = 0, needed = 0; needed < scheduler.channel_tiles; ++round) {
      needed = std::min(ceil_div((round + 1) * clusters, band), scheduler.channel_tiles);
      early = std::max(early, needed - round * pace);
    }
    return {early, scheduler.channel_tiles - early, pace};
  }
};

}  // namespace halfbyte::cuda::act_quant
