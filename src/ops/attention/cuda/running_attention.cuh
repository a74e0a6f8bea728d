// One warp's attention of 16 query rows over keys that arrive in blocks, on tensor cores, with a running
// softmax.
//
// Quantized pages are multiplied as centred codes. A key's scale goes into its scores, and a value's scale
// into its weight, so nothing is dequantized.
#pragma once

#include "device/cuda/codes.cuh"
#include "device/cuda/ptx/approximate.cuh"
#include "device/cuda/ptx/mma.cuh"
#include "device/cuda/with_bits.h"
#include "ops/attention/cuda/query_rows.cuh"
#include "ops/attention/cuda/scores.cuh"

namespace halfbyte::cuda {

/// The warp takes `kKeys` slots of each page, from `first_slot`, and one of the values' `channel_parts`.
template <class T, int kHeadSize, int kKeys>
class RunningAttention {
 public:
  static constexpr int kChannels = kHeadSize / channel_parts(kHeadSize);

  __device__ RunningAttention(const AttentionArguments& arguments, QueryRows<T, kHeadSize> queries,
                              int first_slot, int channel_part)
      : arguments_(arguments),
        queries_(queries),
        first_slot_(first_slot),
        first_channel_(kChannels < kHeadSize ? channel_part * kChannels : 0) {}

  /// `keys` is a SharedPage. A row sees the positions below `visible[row]`.
  __device__ void add_keys(const std::byte* keys, int page, const int (&visible)[2]) {
    const int first_position = page * kPageTokens + first_slot_;
    branch_on_bits(arguments_.key_pages.bits, [&]<int kBits>() {
      multiply_keys<kBits>(keys);
      if constexpr (kBits < 16) {
        constexpr SharedPage kPage{{kHeadSize, kBits, true}};
        for_each_score(keys + kPage.scales_byte(),
                       [](float& score, float scale) { score *= scale * (1 / kCentredStep); });
      }
    });
    if (arguments_.key_pages.bits < 16) {
      const SharedPage layout{{kHeadSize, arguments_.key_pages.bits, true}};
      add_offsets(reinterpret_cast<const KeyOffset*>(keys + layout.offsets_byte()), first_position);
    }
    cap_and_mask<kKeys>(&scores_[0][0], arguments_, first_position, visible);
  }

  /// The values of the keys last added.
  __device__ void add_values(const std::byte* values) {
    branch_on_bits(arguments_.value_pages.bits, [&]<int kBits>() {
      constexpr SharedPage kPage{{kHeadSize, kBits}};
      weigh<(kBits < 16)>(values + kPage.scales_byte());
      multiply_values<kBits>(values + first_channel_ * kBits / 8);
    });
  }

  /// The exponent of 2 that has been taken out of a row's weights.
  __device__ float maximum(int row) const { return maxima_[row]; }

  /// Called by the whole warp.
  __device__ float total_weight(int row) const { return warp_sum<4>(totals_[row]); }

  /// Calls `function(even channel, pair)` for the lane's weighted sums, which are not yet divided by the
  /// total.
  template <class Function>
  __device__ void for_each_pair(int row, Function function) const {
    branch_on_bits(arguments_.value_pages.bits, [&]<int kBits>() {
      const int column = lane_index() % 4 * 2;
#pragma unroll
      for (int block = 0; block < kChannels / 8; ++block) {
        if constexpr (kBits == 16) {
          function(first_channel_ + value_channel(kBits, block, column),
                   make_float2(outputs_[block][2 * row], outputs_[block][2 * row + 1]));
        } else {  // Neighbouring channels are in neighbouring blocks.
          const int even = block / 2 * 2;
          const int i = 2 * row + block % 2;
          function(first_channel_ + value_channel(kBits, even, column + block % 2),
                   make_float2(outputs_[even][i] / kCentredStep, outputs_[even + 1][i] / kCentredStep));
        }
      }
    });
  }

 private:
  /// Calls `function(score, its slot's scale)`.
  template <class Function>
  __device__ void for_each_score(const std::byte* scales, Function function) {
#pragma unroll
    for (int block = 0; block < kKeys / 8; ++block) {
      const float2 two =
          reinterpret_cast<const float2*>(scales)[first_slot_ / 2 + block * 4 + lane_index() % 4];
#pragma unroll
      for (int i = 0; i < 4; ++i) function(scores_[block][i], i % 2 == 0 ? two.x : two.y);
    }
  }

  /// Where this lane points ldmatrix, for 16 slots by 32 bytes: the two groups of 8 slots, then 16 bytes on.
  template <int kBits>
  __device__ const std::byte* matrix_row(const std::byte* page, int slot, int byte) const {
    constexpr SharedPage kPage{{kHeadSize, kBits}};
    // A row of 48 bytes has no second 16 at its end. They are then not used.
    const int own_byte = byte + 16 < kPage.layout.row_bytes() ? byte + lane_index() / 16 * 16 : byte;
    return page + (first_slot_ + slot + lane_index() % 16) * kPage.row_pitch() + own_byte;
  }

  template <int kBits>
  __device__ void multiply_keys(const std::byte* keys) {
    constexpr int kPerUnit = 16 / kBits;
    constexpr int kRowBytes = kHeadSize * kBits / 8;
    const T* query = queries_.operand[lane_index() % 16].values + lane_index() / 16 * 8;
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) scores_[i / 4][i % 4] = 0;
#pragma unroll
    for (int byte = 0; byte < kRowBytes; byte += 32) {
      const int steps = min(kRowBytes - byte, 32) / 16 * kPerUnit / 2;
      std::uint32_t a[kPerUnit][4];
#pragma unroll
      for (int step = 0; step < kPerUnit; ++step) {
        if (step < steps) ptx::ldmatrix_x4(a[step], query + byte * 8 / kBits + step * 16);
      }
#pragma unroll
      for (int slot = 0; slot < kKeys; slot += 16) {
        std::uint32_t words[4];
        ptx::ldmatrix_x4(words, matrix_row<kBits>(keys, slot, byte));
#pragma unroll
        for (int i = 0; i < 2 * kPerUnit; ++i) {
          const int step = i / 2;
          const auto b = [&](int index) {
            return centred_codes<T, kBits>(words[index / kPerUnit * 2 + i % 2], index % kPerUnit);
          };
          if (step < steps)
            ptx::mma_m16n8k16<T>(scores_[slot / 8 + i % 2], a[step], b(2 * step), b(2 * step + 1));
        }
      }
    }
  }

  /// Adds the queries' products with the page's offsets.
  __device__ void add_offsets(const KeyOffset* entries, int first_position) {
#pragma unroll 1
    for (int first = 0; first < kKeyOffsets && (entries[first].low != 0 || entries[first].high != 0);
         first += 4) {
      const auto entry =
          bit_cast<KeyOffset>(reinterpret_cast<const uint4*>(entries)[first + lane_index() % 4]);
      std::uint32_t a[4];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const T* query = queries_.rotated[lane_index() / 4 + 8 * row].values + entry.pair;
        a[row] = a[row + 2] = bit_cast<std::uint32_t>(Pair<T>(query[0], query[kHeadSize / 2]));
      }
#pragma unroll
      for (int block = 0; block < kKeys / 8; ++block) {
        const uint2 b = turned_offset<T>(entry, first_position + block * 8 + lane_index() / 4);
        ptx::mma_m16n8k16<T>(scores_[block], a, b.x, b.y);
      }
    }
  }

  /// Turns the scores into weights. With scales, the running maximum is that of score + log2 |scale|: the
  /// largest scaled weight is then near 1, and the rest fit 16 bits whatever the values' magnitude.
  template <bool kScaled>
  __device__ void weigh(const std::byte* scales) {
    const float log2_scale = arguments_.log2_scale;
    float largest[2] = {-INFINITY, -INFINITY};
    int i = 0;
    const auto each_score = [&](auto function) {
      i = 0;
      if constexpr (kScaled) {
        for_each_score(scales, [&](float& score, float scale) { function(score, scale, i++ % 4 / 2); });
      } else {
#pragma unroll
        for (int j = 0; j < kKeys / 2; ++j) function(scores_[j / 4][j % 4], 1.0F, j % 4 / 2);
      }
    };
    each_score([&](float score, float scale, int row) {
      largest[row] = fmaxf(
          largest[row], kScaled ? fmaf(score, log2_scale, ptx::lg2(fmaxf(fabsf(scale), 0x1p-80F))) : score);
    });
#pragma unroll
    for (float& value : largest) value = warp_max<4>(value) * (kScaled ? 1 : log2_scale);

    if (__any_sync(kAllLanes, largest[0] > maxima_[0] || largest[1] > maxima_[1])) {
      raise_maximum(0, largest[0]);
      raise_maximum(1, largest[1]);
    }
    each_score([&](float& score, float scale, int row) {
      score = ptx::ex2(fmaf(score, log2_scale, -maxima_[row]));
      totals_[row] += score;
      score *= scale;
    });
  }

  __device__ void raise_maximum(int row, float candidate) {
    const float maximum = fmaxf(maxima_[row], candidate);
    const float decay = ptx::ex2(maxima_[row] - maximum);
    maxima_[row] = maximum;
    totals_[row] *= decay;
#pragma unroll
    for (auto& block : outputs_) {
      block[2 * row] *= decay;
      block[2 * row + 1] *= decay;
    }
  }

  template <int kBits>
  __device__ void multiply_values(const std::byte* values) {
    constexpr int kPerUnit = 16 / kBits;
    constexpr int kRowBytes = kChannels * kBits / 8;
#pragma unroll
    for (int slot = 0; slot < kKeys; slot += 16) {
      std::uint32_t weights[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        weights[i] =
            pack_pair<T>(scores_[slot / 8 + i / 2][i % 2 * 2], scores_[slot / 8 + i / 2][i % 2 * 2 + 1]);
#pragma unroll
      for (int byte = 0; byte < kRowBytes; byte += 32) {
        std::uint32_t words[4];
        ptx::ldmatrix_x4_trans(words, matrix_row<kBits>(values, slot, byte));
#pragma unroll
        for (int i = 0; i < 2 * kPerUnit; ++i) {
          const int block = byte / 16 * kPerUnit + i;
          const auto b = [&](int keys) {
            return centred_codes<T, kBits>(words[i / kPerUnit * 2 + keys], i % kPerUnit);
          };
          if (block < kChannels / 8) ptx::mma_m16n8k16<T>(outputs_[block], weights, b(0), b(1));
        }
      }
    }
  }

  const AttentionArguments& arguments_;
  QueryRows<T, kHeadSize> queries_;
  int first_slot_;
  int first_channel_;
  float scores_[kKeys / 8][4];
  float outputs_[kChannels / 8][4] = {};
  float maxima_[2] = {kNoScore, kNoScore};
  float totals_[2] = {};
};

}  // namespace halfbyte::cuda
