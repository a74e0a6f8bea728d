// From a tile in shared memory to tensor core fragments.
//
// Masking a code gives it as a subnormal float (common/codes.cuh), and one fused multiply-add then gives
// q * s - 8 * s. The product 8 * s is exact, so the weight is rounded only once. With other zeros z * s is
// not exact, so there q - z comes first, which is exact, at one more instruction for each pair of weights.
//
// To make up for a code's 2^-24, packing multiplies each channel's scales by a power of two that brings the
// largest to the top of float16's range, and the epilogue takes that out in float32. Scales of any magnitude
// fit this way. Weights within 2^-5 of the channel's largest scale have float16's full precision; smaller
// ones have an absolute error of at most 2^-15 of that scale.
//
// float_codes.h derives the same for E2M1 and E4M3 codes.
#pragma once

#include "device/cuda/codes.cuh"
#include "device/cuda/ptx/shared_address.cuh"
#include "ops/gemm/cuda/weight_only/float_codes.h"
#include "ops/gemm/cuda/weight_only/tile_layout.h"

namespace halfbyte::cuda {

/// Each is a main loop of its own.
enum class Unpacking {
  symmetric,     ///< No zeros, and groups of 64 or 128. Also dense weights.
  with_zeros,    ///< Integer zeros, and groups of 64 or 128.
  small_groups,  ///< No zeros, and 4-bit groups of 16 or 32.
  general,       ///< Any groups, zeros and offsets.
  floats         ///< E2M1 or E4M3 codes.
};

/// The layouts that a kernel has main loops for. Dense weights count as integers.
enum class Codes { integers, floats };

/// Calls `function.operator()<kUnpacking>()`.
template <int kBits, Codes kCodes, class Function>
__device__ __forceinline__ void with_unpacking(const TileLayout& layout, Function function) {
  if constexpr (kBits == 16) {
    function.template operator()<Unpacking::symmetric>();
  } else if constexpr (kCodes == Codes::floats) {
    function.template operator()<Unpacking::floats>();
  } else if (kBits == 4 && layout.groups > 2 && !layout.has(Plane::zeros)) {
    if constexpr (kBits == 4) function.template operator()<Unpacking::small_groups>();
  } else if (layout.groups > 2 || layout.has(Plane::offsets)) {
    function.template operator()<Unpacking::general>();
  } else if (layout.has(Plane::zeros)) {
    function.template operator()<Unpacking::with_zeros>();
  } else {
    function.template operator()<Unpacking::symmetric>();
  }
}

inline constexpr int kHalfTileSteps = 4;
static_assert(2 * kHalfTileSteps * kStepColumns == kTileColumns);

/// The A operands of 64 columns.
using Fragments = std::uint32_t[kHalfTileSteps][4];

/// Where a lane's share of a tile lies in shared memory. Other tiles are reached by an offset.
template <int kBits>
struct TileAddress {
  const std::byte* codes;
  const std::byte* parameters[2] = {};  ///< Of each half's first group.

  /// Called by a whole warp, outside the main loop.
  __device__ TileAddress(const std::byte* tile, const TileLayout& layout)
      : codes(ptx::computed_once_per_lane(tile + lane_index() * sizeof(uint4))) {
    if constexpr (kBits < 16) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        parameters[half] = ptx::computed_once_per_lane(
            tile + layout.parameter_byte(Plane::scales, half * layout.groups / 2, lane_index() / 4 * 2));
      }
    }
  }
};

/// One lane's words of half a tile.
template <int kBits>
class HalfTileCodes {
 public:
  __device__ HalfTileCodes(const TileAddress<kBits>& address, int offset, int half) {
    const auto* vectors =
        reinterpret_cast<const uint4*>(address.codes + offset) + half * kVectors * kWarpThreads;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) codes_[i] = vectors[i * kWarpThreads];
  }

  /// Keeps the compiler from unpacking before this point.
  __device__ void pin() {
#pragma unroll
    for (uint4& vector : codes_)
      asm volatile("" : "+r"(vector.x), "+r"(vector.y), "+r"(vector.z), "+r"(vector.w));
  }

 protected:
  static constexpr int kPairsPerWord = 16 / kBits;

  /// The word with the two codes of one fragment register.
  __device__ std::uint32_t word(int step, int fragment_register) const {
    const int index = (step * 4 + fragment_register) / kPairsPerWord;
    const uint4& vector = codes_[index / 4];
    return index % 4 == 0 ? vector.x : index % 4 == 1 ? vector.y : index % 4 == 2 ? vector.z : vector.w;
  }

 private:
  static constexpr int kVectors = kBits / 4;

  uint4 codes_[kVectors];
};

/// Parameters are stored in float16. `factor` applies to bfloat16 only.
template <class T>
__device__ Pair<T> convert_parameters(std::uint32_t halves, float factor) {
  if constexpr (std::is_same_v<T, half>) {
    return bit_cast<half2>(halves);
  } else {
    const float2 values = unpack_pair<half>(halves);
    return __floats2bfloat162_rn(values.x * factor, values.y * factor);
  }
}

/// One lane's share of half a tile. Constructing it starts the loads, so that other work can hide them.
template <class T, int kBits, Unpacking kUnpacking>
class HalfTile : public HalfTileCodes<kBits> {
 public:
  __device__ HalfTile(const TileAddress<kBits>& address, int offset, int half, const TileLayout& layout)
      : HalfTileCodes<kBits>(address, offset, half) {
    if constexpr (kBits < 16) {
      parameters_ = address.parameters[half] + offset;
      first_group_ = load_group(parameters_, layout);
    }
    if constexpr (kUnpacking == Unpacking::small_groups) {
#pragma unroll
      for (int step = 1; step < kHalfTileSteps; ++step) {
        const int group = layout.groups == 8 ? step : step / 2;
        later_scales_[step - 1] = *reinterpret_cast<const std::uint32_t*>(parameters_ + group * kPlaneBytes);
      }
    }
  }

  __device__ void unpack(Fragments& fragments, const TileLayout& layout) const {
#pragma unroll
    for (int step = 0; step < kHalfTileSteps; ++step) {
      Group group = kUnpacking == Unpacking::general && step > 0
                        ? load_group(parameters_ + (step * layout.groups >> 3) * layout.group_bytes(), layout)
                        : first_group_;
      if (kUnpacking == Unpacking::small_groups && step > 0) group.scales = later_scales_[step - 1];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        fragments[step][i] = isolate_codes<kBits>(this->word(step, i), i % this->kPairsPerWord);
        if constexpr (kBits < 16) fragments[step][i] = dequantize(fragments[step][i], group, i % 2);
      }
    }
  }

 private:
  static constexpr std::uint32_t kMiddleCodes = (1U + (code_unit(kBits, 1) << 16)) << (kBits - 1);

  /// Each word holds the lane's even channel, then its odd one.
  struct Group {
    std::uint32_t scales;
    std::uint32_t zeros;
    std::uint32_t offsets;
  };

  static __device__ Group load_group(const std::byte* parameters, const TileLayout& layout) {
    const auto load = [&](Plane plane) {
      return *reinterpret_cast<const std::uint32_t*>(parameters + static_cast<int>(plane) * kPlaneBytes);
    };
    constexpr bool kGeneral = kUnpacking == Unpacking::general;
    const bool has_zeros = kUnpacking == Unpacking::with_zeros || (kGeneral && layout.has(Plane::zeros));
    return {load(Plane::scales), has_zeros ? load(Plane::zeros) : kMiddleCodes,
            kGeneral && layout.has(Plane::offsets) ? load(Plane::offsets) : 0};
  }

  /// The compiler computes what depends only on the group once.
  static __device__ std::uint32_t dequantize(std::uint32_t codes, const Group& group, bool odd_channel) {
    const auto own = [&](Pair<T> both) {
      return odd_channel ? Pair<T>(both.y, both.y) : Pair<T>(both.x, both.x);
    };
    const auto q = bit_cast<Pair<T>>(codes);
    const auto zeros = bit_cast<Pair<T>>(group.zeros);
    const Pair<T> scales =
        convert_parameters<T>(group.scales, 0x1p109F);  // 2^109 * 2^-133 is float16's 2^-24.
    if constexpr (kUnpacking == Unpacking::symmetric || kUnpacking == Unpacking::small_groups) {
      return bit_cast<std::uint32_t>(__hfma2(q, own(scales), own(__hmul2(scales, __hneg2(zeros)))));
    } else if constexpr (kUnpacking == Unpacking::with_zeros) {
      return bit_cast<std::uint32_t>(__hmul2(__hsub2(q, own(zeros)), own(scales)));
    } else {
      return bit_cast<std::uint32_t>(
          __hfma2(__hsub2(q, own(zeros)), own(scales), own(convert_parameters<T>(group.offsets, 1.0F))));
    }
  }

  const std::byte* parameters_ = nullptr;  ///< Of the half tile's first group.
  Group first_group_{};
  std::uint32_t later_scales_[kHalfTileSteps - 1] = {};  ///< Of small groups, for each step but the first.
};

/// The same for float codes.
template <class T, int kBits>
class HalfTile<T, kBits, Unpacking::floats> : public HalfTileCodes<kBits> {
 public:
  __device__ HalfTile(const TileAddress<kBits>& address, int offset, int half, const TileLayout& layout)
      : HalfTileCodes<kBits>(address, offset, half) {
    const std::byte* parameters = address.parameters[half] + offset;
    scales_[0] = *reinterpret_cast<const std::uint32_t*>(parameters);
    // In groups of 32, odd steps read the same word again. So one main loop serves NVFP4 and MXFP4.
    if constexpr (kBits == 4) {
      scales_[1] =
          *reinterpret_cast<const std::uint32_t*>(parameters + (layout.groups == 4 ? kPlaneBytes : 0));
    }
  }

  __device__ void unpack(Fragments& fragments, const TileLayout& /*layout*/) const {
#pragma unroll
    for (int step = 0; step < kHalfTileSteps; ++step) {
      const Pair<T> both = scales(step);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        std::uint32_t pair = float_pair(kBits, this->word(step, i), i % this->kPairsPerWord);
        if constexpr (kHalf) pair += (pair & 0x7FFF7FFFU) * 7;  // All but the signs move up by three bits.
        const Pair<T> scale = i % 2 == 1 ? Pair<T>(both.y, both.y) : Pair<T>(both.x, both.x);
        fragments[step][i] = bit_cast<std::uint32_t>(__hmul2(bit_cast<Pair<T>>(pair), scale));
      }
    }
  }

 private:
  static constexpr bool kHalf = std::is_same_v<T, half>;

  /// Of the lane's even channel and its odd one. In bfloat16 they are 2^112 times as large as in float16.
  __device__ Pair<T> scales(int step) const {
    if constexpr (kBits == 8) {
      return convert_parameters<T>(scales_[0], 0x1p112F);
    } else {
      constexpr int kShift = kHalf ? kScaleByteShift : kScaleByteShift - 3;
      constexpr std::uint32_t kHighExponentBits = kHalf ? 0 : 0x70007000U;
      return bit_cast<Pair<T>>((isolate_codes<8>(scales_[step % 2], step / 2) << kShift) + kHighExponentBits);
    }
  }

  std::uint32_t scales_[kBits == 4 ? 2 : 1];
};

}  // namespace halfbyte::cuda
