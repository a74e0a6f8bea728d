// Brings cache pages into shared memory as wgmma operands of 16 bits.
//
// A whole page of 16 bits comes by TMA. A warpgroup's threads unpack quantized pages, once for the block.
// They also copy a page that is not full, whose other slots may hold anything and must read as zeros.
#pragma once

#include "device/cuda/ptx/tma.cuh"
#include "ops/attention/cuda/prompt_tile.cuh"

namespace halfbyte::cuda {

inline constexpr int kGroupThreads = 4 * kWarpThreads;
inline constexpr int kSlabChannels = 64;

/// Rows of a head's channels, in slabs whose rows have the 128-byte swizzle.
template <int kHeadSize, int kRows>
struct alignas(1024) SwizzledRows {
  static constexpr int kSlabs = ceil_div(kHeadSize, kSlabChannels);
  static constexpr int kSlabBytes = kRows * kSlabChannels * 2;

  std::byte slabs[kSlabs][kRows][kSlabChannels * 2];

  template <class Word>
  __device__ Word& at(unsigned row, unsigned channel) {
    return *reinterpret_cast<Word*>(
        &slabs[channel / kSlabChannels][row][channel % kSlabChannels * 2 ^ row % 8 * 16]);
  }
};

/// A page's key offsets at each of its positions. Lane t of a quad takes offsets t and t + 4.
struct alignas(16) TurnedOffsets {
  uint4 operands[kPageTokens][4];
  int2 pairs[4];
  bool used;
};

/// The keys or the values of one head in one page. Slots from `rows` on are not in use.
struct PageSource {
  const std::byte* bytes;
  int rows;
};

/// Four 8-bit codes as two pairs of (code - 128) / 128, which is exact, times a row's extreme element.
template <class T>
class RowUnpacker {
 public:
  __device__ explicit RowUnpacker(float extreme)
      : extreme_(bit_cast<Pair<T>>(pack_pair<T>(extreme, extreme))) {
    if constexpr (!kHalf) {
      const float rest = extreme - float(extreme_.x);
      rest_ = bit_cast<Pair<T>>(pack_pair<T>(rest, rest));
    }
  }

  __device__ uint4 operator()(std::uint32_t first, std::uint32_t second) const {
    return make_uint4(pair(first, 0x4140), pair(first, 0x4342), pair(second, 0x4140), pair(second, 0x4342));
  }

 private:
  static constexpr bool kHalf = std::is_same_v<T, half>;

  __device__ std::uint32_t pair(std::uint32_t codes, unsigned selector) const {
    const auto constant = [](std::uint32_t bits) { return bit_cast<Pair<T>>(bits * 0x10001U); };
    if constexpr (kHalf) {
      // Below the byte 0x48, a code is 8 + code / 128.
      const Pair<T> centred =
          __hsub2(bit_cast<Pair<T>>(__byte_perm(codes, 0x48, selector)), constant(0x4880));
      return bit_cast<std::uint32_t>(__hmul2(centred, extreme_));
    } else {
      // Alone it is code * 2^-133. Rounding a key's extreme to bfloat16 would scale its whole score.
      const Pair<T> centred =
          __hfma2(bit_cast<Pair<T>>(__byte_perm(codes, 0, selector)), constant(0x7E80), constant(0xBF80));
      return bit_cast<std::uint32_t>(__hfma2(centred, extreme_, __hmul2(centred, rest_)));
    }
  }

  Pair<T> extreme_;
  Pair<T> rest_{};
};

/// A warpgroup's work on the pages of one stage, whose rows are `Rows`. A thread takes 16 channels of each
/// slab, in two slots.
template <class T, int kHeadSize, class Rows>
class PageProducer {
 public:
  static __device__ void copy_whole(Rows& to, int first_row, const CUtensorMap& map, int page, int kv_head,
                                    ptx::Mbarrier* barrier) {
    if (thread() < kWarpThreads && ptx::elect_one()) {
      ptx::mbarrier_expect_tx(barrier, Rows::kSlabs * kPageTokens * kSlabChannels * 2);
#pragma unroll
      for (int slab = 0; slab < Rows::kSlabs; ++slab)
        ptx::cp_async_bulk_tensor_4d(to.slabs[slab][first_row], map, {slab * kSlabChannels, 0, kv_head, page},
                                     barrier);
    }
    __syncwarp();
  }

  static __device__ void copy_part(Rows& to, int first_row, PageSource from) {
#pragma unroll 4
    for (int i = thread(); i < kPageTokens * kHeadSize / 8; i += kGroupThreads) {
      const int slot = i / (kHeadSize / 8);
      to.template at<uint4>(first_row + slot, i % (kHeadSize / 8) * 8) =
          slot < from.rows ? reinterpret_cast<const uint4*>(from.bytes)[i] : uint4{};
    }
  }

  /// `wait` is called once loads are on their way, before anything is stored.
  template <int kBits, class Wait>
  static __device__ __forceinline__ void unpack(Rows& to, int first_row, PageSource from, Wait wait) {
    using Codes = std::conditional_t<kBits == 8, uint4, uint2>;
    constexpr PageLayout kLayout{kHeadSize, kBits};
    constexpr int kBatchSlabs = Rows::kSlabs > 1 ? 2 : 1;
    const int own_slot = thread() / 4;
    const int own_channel = thread() % 4 * 16;
    const auto exists = [&](int slab) {
      return kHeadSize % kSlabChannels == 0 || slab * kSlabChannels + own_channel < kHeadSize;
    };
    const std::byte* own = from.bytes + own_slot * kLayout.row_bytes() + own_channel * kBits / 8;
    float scales[2];
#pragma unroll
    for (int half = 0; half < 2; ++half)
      scales[half] = reinterpret_cast<const float*>(from.bytes +
                                                    kLayout.scales_byte())[own_slot + half * kPageTokens / 2];
#pragma unroll 1
    for (int first = 0; first < Rows::kSlabs; first += kBatchSlabs) {
      Codes codes[2][kBatchSlabs] = {};
#pragma unroll
      for (int i = 0; i < 2 * kBatchSlabs; ++i) {
        const int slab = first + i / 2;
        if (exists(slab))
          codes[i % 2][i / 2] = *reinterpret_cast<const Codes*>(own + i % 2 * kLayout.scales_byte() / 2 +
                                                                slab * kSlabChannels * kBits / 8);
      }
      if (first == 0) wait();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int slot = own_slot + half * kPageTokens / 2;
        const RowUnpacker<T> unpacked(slot < from.rows ? scales[half] * (1 << (kBits - 1)) : 0);
#pragma unroll
        for (int i = 0; i < kBatchSlabs; ++i) {
          const uint4 bytes = as_bytes(codes[half][i]);
          const int channel = (first + i) * kSlabChannels + own_channel;
          to.template at<uint4>(first_row + slot, channel) = unpacked(bytes.x, bytes.y);
          to.template at<uint4>(first_row + slot, channel + 8) = unpacked(bytes.z, bytes.w);
        }
      }
    }
  }

  /// `used` says whether the first of the `entries` is.
  static __device__ void turn_offsets(TurnedOffsets& to, const KeyOffset* entries, bool used,
                                      int first_position) {
    if (thread() == 0) to.used = used;
    if (!used) return;
    const auto entry = [&](int i) {
      return bit_cast<KeyOffset>(reinterpret_cast<const uint4*>(entries)[thread() % 4 + i]);
    };
    const KeyOffset first = entry(0);
    const KeyOffset second = entry(4);
    if (thread() < 4) to.pairs[thread()] = make_int2(first.pair, second.pair);
#pragma unroll
    for (int slot = thread() / 4; slot < kPageTokens; slot += kPageTokens / 2) {
      const uint2 low = turned_offset<T>(first, first_position + slot);
      const uint2 high = turned_offset<T>(second, first_position + slot);
      to.operands[slot][thread() % 4] = make_uint4(low.x, low.y, high.x, high.y);
    }
  }

 private:
  static __device__ int thread() { return threadIdx.x % kGroupThreads; }

  static __device__ uint4 as_bytes(uint4 codes) { return codes; }

  /// A 4-bit code in the upper half of a byte is the 8-bit code of the same number.
  static __device__ uint4 as_bytes(uint2 codes) {
    const auto widened = [](std::uint32_t word, unsigned selector) {
      return __byte_perm(word << 4 & 0xF0F0F0F0U, word & 0xF0F0F0F0U, selector);
    };
    return make_uint4(widened(codes.x, 0x5140), widened(codes.x, 0x7362), widened(codes.y, 0x5140),
                      widened(codes.y, 0x7362));
  }
};

}  // namespace halfbyte::cuda
