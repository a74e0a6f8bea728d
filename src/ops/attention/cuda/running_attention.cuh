// One warp's attention of 8 or 16 query rows over keys that arrive in blocks, on tensor cores, with a running
// softmax.
//
// The outputs are summed transposed, as values by weights, so that 8 rows fill their side of an instruction.
//
// Quantized pages are multiplied as codes: values centred, as their sums are long, and keys as they are. A
// key's scale goes into its scores, and a value's scale into its weight, so nothing is dequantized.
#pragma once

#include "device/cuda/codes.cuh"
#include "device/cuda/ptx/approximate.cuh"
#include "device/cuda/ptx/mma.cuh"
#include "device/cuda/with_bits.h"
#include "ops/attention/cuda/query_rows.cuh"
#include "ops/attention/cuda/scores.cuh"

namespace halfbyte::cuda {

/// The warp takes `kKeys` slots of each page, from `first_slot`, and one of the values' `channel_parts`.
template <class T, int kHeadSize, int kKeys, int kRows = kQueryRows>
class RunningAttention {
 public:
  using Queries = QueryRows<T, kHeadSize>;
  static constexpr int kChannels = kHeadSize / channel_parts(kHeadSize);
  static constexpr int kLaneRows = kRows / 4;

  __device__ RunningAttention(const AttentionArguments& arguments, Queries queries, int first_slot,
                              int channel_part)
      : arguments_(arguments),
        queries_(queries),
        first_slot_(first_slot),
        first_channel_(kChannels < kHeadSize ? channel_part * kChannels : 0) {}

  /// `keys` is a swizzled page. A row sees the positions below `visible[row]`.
  __device__ void add_keys(const std::byte* keys, int page, const int (&visible)[2]) {
    const int first_position = page * kPageTokens + first_slot_;
    branch_on_bits(arguments_.key_pages.bits, [&]<int kBits>() {
      multiply_keys<kBits>(keys);
      if constexpr (kBits < 16) {
        constexpr PageLayout kPage{kHeadSize, kBits, true};
        for_each_score<true>(keys + kPage.scales_byte(), [](float& score, float scale, int) {
          score *= scale * (1 / Queries::kScoreUnit);
        });
      }
    });
    if (arguments_.key_pages.bits < 16) {
      const PageLayout layout{kHeadSize, arguments_.key_pages.bits, true};
      add_offsets(reinterpret_cast<const KeyOffset*>(keys + layout.offsets_byte()), first_position);
    }
    cap_and_mask<kKeys>(&scores_[0][0], arguments_, first_position, visible);
  }

  /// The values of the keys last added.
  __device__ void add_values(const std::byte* values) {
    branch_on_bits(arguments_.value_pages.bits, [&]<int kBits>() {
      constexpr PageLayout kPage{kHeadSize, kBits};
      weigh<(kBits < 16)>(values + kPage.scales_byte());
      multiply_values<kBits>(values);
    });
  }

  // The rest is called by the whole warp, about the rows whose outputs a lane holds: `i` is below
  // `kLaneRows`.

  static __device__ int row(int i) { return i / 2 * 8 + lane_index() % 4 * 2 + i % 2; }

  /// The exponent of 2 that has been taken out of a row's weights.
  __device__ float maximum(int i) const { return of_row(maxima_[i / 2], i); }

  __device__ float total_weight(int i) const { return of_row(warp_sum<4>(totals_[i / 2]), i); }

  /// Calls `function(even channel, pair)` for the lane's weighted sums, which are not yet divided by the
  /// total.
  template <class Function>
  __device__ void for_each_pair(int i, Function function) const {
    branch_on_bits(arguments_.value_pages.bits, [&]<int kBits>() {
      const int column = lane_index() / 4;
#pragma unroll
      for (int tile = 0; tile < kChannels / 16; ++tile) {
        const float first = outputs_[i / 2][tile][i % 2];
        const float second = outputs_[i / 2][tile][i % 2 + 2];
        if constexpr (kBits == 16) {  // Neighbouring channels are four lanes apart.
          const bool odd = column % 2 == 1;
          const float other = __shfl_xor_sync(kAllLanes, odd ? first : second, 4);
          function(first_channel_ + value_channel(kBits, 2 * tile + column % 2, column / 2 * 2),
                   odd ? make_float2(other, second) : make_float2(first, other));
        } else {
          function(first_channel_ + value_channel(kBits, 2 * tile, column),
                   make_float2(first / kCentredStep, second / kCentredStep));
        }
      }
    });
  }

 private:
  static constexpr int kOctets = kRows / 8;  ///< A lane has the scores of row lane / 4 in each.

  /// Takes a value from the lanes that have the scores of `row(i)`.
  static __device__ float of_row(float value, int i) { return __shfl_sync(kAllLanes, value, row(i) % 8 * 4); }

  /// Calls `function(score, its slot's scale, its octet)`.
  template <bool kScaled, class Function>
  __device__ void for_each_score(const std::byte* scales, Function function) {
#pragma unroll
    for (int block = 0; block < kKeys / 8; ++block) {
      const float2 two =
          kScaled ? reinterpret_cast<const float2*>(scales)[first_slot_ / 2 + block * 4 + lane_index() % 4]
                  : make_float2(1, 1);
#pragma unroll
      for (int i = 0; i < 2 * kOctets; ++i) function(scores_[block][i], i % 2 == 0 ? two.x : two.y, i / 2);
    }
  }

  /// Where this lane points ldmatrix, for 16 slots by 32 bytes: the two groups of 8 slots, then 16 bytes on.
  template <int kBits>
  __device__ const std::byte* matrix_row(const std::byte* page, int slot, int byte) const {
    constexpr PageLayout kPage{kHeadSize, kBits};
    // A row of 48 bytes has no second 16 at its end. They are then not used.
    const bool has_second = kPage.row_bytes() % 32 == 0 || byte + 16 < kPage.row_bytes();
    const int own_byte = has_second ? byte + lane_index() / 16 * 16 : byte;
    // Where the swizzle repeats every 16 slots, these add a constant to the address.
    const int skipped = kPage.row_bytes() % 64 == 0 ? slot : 0;
    return page + swizzled_byte(kPage, first_slot_ + slot - skipped + lane_index() % 16, own_byte) +
           skipped * kPage.row_bytes();
  }

  template <int kBits>
  __device__ void multiply_keys(const std::byte* keys) {
    constexpr int kPerUnit = 16 / kBits;
    constexpr int kRowBytes = kHeadSize * kBits / 8;
    const T* query = queries_.operand[lane_index() % 16].values + lane_index() / 16 * 8;
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      const int octet = i % 4 / 2;
      scores_[i / 4][i % 4] =
          kBits < 16 && octet < kOctets ? queries_.operand[8 * octet + lane_index() / 4].start : 0;
    }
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
            return isolate_codes<kBits>(words[index / kPerUnit * 2 + i % 2], index % kPerUnit);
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
    for_each_score<kScaled>(scales, [&](float score, float scale, int octet) {
      largest[octet] = fmaxf(
          largest[octet], kScaled ? fmaf(score, log2_scale, ptx::lg2(fmaxf(fabsf(scale), 0x1p-80F))) : score);
    });
    bool rises = false;
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      if constexpr (!kScaled) largest[octet] *= log2_scale;
      rises = rises || largest[octet] > maxima_[octet];
    }
    if (__any_sync(kAllLanes, rises)) {
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) raise_maximum(octet, warp_max<4>(largest[octet]));
    }
    for_each_score<kScaled>(scales, [&](float& score, float scale, int octet) {
      score = ptx::ex2(fmaf(score, log2_scale, -maxima_[octet]));
      totals_[octet] += score;
      score *= scale;
    });
  }

  __device__ void raise_maximum(int octet, float candidate) {
    const float maximum = fmaxf(maxima_[octet], candidate);
    const float decay = ptx::ex2(maxima_[octet] - maximum);
    maxima_[octet] = maximum;
    totals_[octet] *= decay;
    const float decays[] = {of_row(decay, 0), of_row(decay, 1)};
#pragma unroll
    for (int i = 0; i < kChannels / 4; ++i) outputs_[octet][i / 4][i % 4] *= decays[i % 2];
  }

  template <int kBits>
  __device__ void multiply_values(const std::byte* values) {
    constexpr int kPerUnit = 16 / kBits;
    constexpr int kRowBytes = kChannels * kBits / 8;
#pragma unroll
    for (int slot = 0; slot < kKeys; slot += 16) {
      std::uint32_t weights[kOctets][2];
#pragma unroll
      for (int i = 0; i < 2 * kOctets; ++i) {
        const float* two = &scores_[slot / 8 + i % 2][i / 2 * 2];
        weights[i / 2][i % 2] = pack_pair<T>(two[0], two[1]);
      }
#pragma unroll
      for (int byte = 0; byte < kRowBytes; byte += 32) {
        std::uint32_t words[4];
        ptx::ldmatrix_x4_trans(words, matrix_row<kBits>(values, slot, first_channel_ * kBits / 8 + byte));
#pragma unroll
        for (int i = 0; i < kPerUnit; ++i) {
          const int tile = byte / 32 * kPerUnit + i;
          if (tile >= kChannels / 16) continue;
          const auto part = [&](int block, int keys) {
            return centred_codes<T, kBits>(words[block / kPerUnit * 2 + keys], block % kPerUnit);
          };
          const std::uint32_t a[] = {part(2 * i, 0), part(2 * i + 1, 0), part(2 * i, 1), part(2 * i + 1, 1)};
#pragma unroll
          for (int octet = 0; octet < kOctets; ++octet)
            ptx::mma_m16n8k16<T>(outputs_[octet][tile], a, weights[octet][0], weights[octet][1]);
        }
      }
    }
  }

  const AttentionArguments& arguments_;
  Queries queries_;
  int first_slot_;
  int first_channel_;
  float scores_[kKeys / 8][4];
  float outputs_[kOctets][kChannels / 16][4] = {};
  float maxima_[2] = {kNoScore, kNoScore};
  float totals_[2] = {};
};

}  // namespace halfbyte::cuda
