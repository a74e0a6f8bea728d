// Brings cache pages into shared memory as wgmma operands of 16 bits.
//
// A whole page of 16 bits comes by TMA. One that is not full is copied row by row, as its other slots may
// hold anything and must read as zeros. A warpgroup unpacks quantized pages, once for the block.
#pragma once

#include "device/cuda/ptx/cp_async.cuh"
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

/// A page's key offsets at each of its positions. In step s, lane t of a quad takes offset 4s + t.
struct alignas(16) TurnedOffsets {
  uint2 operands[2][kPageTokens][4];
  int pairs[2][4];
  int steps;  ///< Of four offsets each, that have any in use.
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

/// Called by one warp.
template <int kHeadSize, int kRows>
__device__ void copy_page(SwizzledRows<kHeadSize, kRows>& to, int first_row, PageSource from) {
#pragma unroll 4
  for (int i = lane_index(); i < kPageTokens * kHeadSize / 8; i += kWarpThreads) {
    const int slot = i / (kHeadSize / 8);
    ptx::cp_async(&to.template at<uint4>(first_row + slot, i % (kHeadSize / 8) * 8), from.bytes + 16 * i,
                  slot < from.rows ? 16 : 0);
  }
  ptx::cp_async_commit_group();
  ptx::cp_async_wait_group<0>();
  ptx::fence_proxy_async();
}

/// A warpgroup's way through a run of quantized pages. A thread takes 16 channels of each slab, in two slots.
/// As soon as it has unpacked some codes, it fetches later ones into their registers.
template <class T, int kHeadSize, int kBits>
class PageUnpacker {
 public:
  __device__ explicit PageUnpacker(const std::byte* first_page) {
#pragma unroll
    for (int half = 0; half < 2; ++half) fetch(half, first_page, 0);
  }

  template <int kRows>
  __device__ __forceinline__ void unpack(SwizzledRows<kHeadSize, kRows>& to, int first_row, PageSource from,
                                         const std::byte* next_page) {
#pragma unroll 1
    for (int first = 0; first < kSlabs; first += kBatchSlabs) {
      const bool is_last = first + kBatchSlabs >= kSlabs;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int slot = own_slot(half);
        const RowUnpacker<T> unpacked(slot < from.rows ? scales_[half] * (1 << (kBits - 1)) : 0);
#pragma unroll
        for (int i = 0; i < kBatchSlabs; ++i) {
          const uint4 bytes = as_bytes(codes_[half][i]);
          to.template at<uint4>(first_row + slot, own_channel(first + i)) = unpacked(bytes.x, bytes.y);
          to.template at<uint4>(first_row + slot, own_channel(first + i) + 8) = unpacked(bytes.z, bytes.w);
        }
        fetch(half, is_last ? next_page : from.bytes, is_last ? 0 : first + kBatchSlabs);
      }
    }
  }

  /// Each of the two tensor core steps is needed if its first offset is in use.
  static __device__ int offset_steps(const std::byte* page) {
    const auto used = [&](int i) {
      const float2 values = *reinterpret_cast<const float2*>(&entries(page)[i].low);
      return values.x != 0 || values.y != 0 ? 1 : 0;
    };
    return used(0) + used(4);
  }

  static __device__ void turn_offsets(TurnedOffsets& to, const std::byte* page, int steps,
                                      int first_position) {
    if (thread() == 0) to.steps = steps;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const auto entry =
          bit_cast<KeyOffset>(reinterpret_cast<const uint4*>(entries(page))[4 * step + thread() % 4]);
      if (thread() < 4) to.pairs[step][thread()] = entry.pair;
#pragma unroll
      for (int half = 0; half < 2; ++half)
        to.operands[step][own_slot(half)][thread() % 4] =
            turned_offset<T>(entry, first_position + own_slot(half));
    }
  }

 private:
  using Codes = std::conditional_t<kBits == 8, uint4, uint2>;
  static constexpr int kSlabs = ceil_div(kHeadSize, kSlabChannels);
  static constexpr int kBatchSlabs = kSlabs > 1 ? 2 : 1;

  static __device__ unsigned thread() { return threadIdx.x % kGroupThreads; }
  static __device__ int own_slot(int half) { return thread() / 4 + half * kPageTokens / 2; }
  static __device__ unsigned own_channel(int slab) { return slab * kSlabChannels + thread() % 4 * 16; }
  static __device__ const KeyOffset* entries(const std::byte* page) {
    return reinterpret_cast<const KeyOffset*>(page + PageLayout{kHeadSize, kBits}.offsets_byte());
  }

  /// With heads of 96, some channels are the next row's. They reach no result.
  __device__ void fetch(int half, const std::byte* page, int first_slab) {
    constexpr PageLayout kLayout{kHeadSize, kBits};
    scales_[half] = reinterpret_cast<const float*>(page + kLayout.scales_byte())[own_slot(half)];
#pragma unroll
    for (int i = 0; i < kBatchSlabs; ++i)
      codes_[half][i] = *reinterpret_cast<const Codes*>(page + own_slot(half) * kLayout.row_bytes() +
                                                        own_channel(first_slab + i) * kBits / 8);
  }

  static __device__ uint4 as_bytes(uint4 codes) { return codes; }

  /// A 4-bit code in the upper half of a byte is the 8-bit code of the same number.
  static __device__ uint4 as_bytes(uint2 codes) {
    const auto widened = [](std::uint32_t word, unsigned selector) {
      return __byte_perm(word << 4 & 0xF0F0F0F0U, word & 0xF0F0F0F0U, selector);
    };
    return make_uint4(widened(codes.x, 0x5140), widened(codes.x, 0x7362), widened(codes.y, 0x5140),
                      widened(codes.y, 0x7362));
  }

  Codes codes_[2][kBatchSlabs];
  float scales_[2];
};

}  // namespace halfbyte::cuda
