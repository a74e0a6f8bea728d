// Integer codes as 16-bit floats.
//
// An integer below 256, read as a 16-bit float, is itself times the smallest subnormal: 2^-24 in float16,
// 2^-133 in bfloat16. So masking a code converts it, with no bias to take out again.
#pragma once

#include "device/cuda/numeric.cuh"

namespace halfbyte::cuda {

/// Code `index` of each 16-bit half of `word`, alone in its half. An odd 4-bit code stays in the upper nibble
/// of its byte, so it counts 16 times as much.
template <int kBits>
__device__ std::uint32_t isolate_codes(std::uint32_t word, int index) {
  if constexpr (kBits == 4) {
    return (word >> index / 2 * 8) & (index % 2 == 0 ? 0x000F000FU : 0x00F000F0U);
  } else if constexpr (kBits == 8) {
    return __byte_perm(word, 0, index == 0 ? 0x4240 : 0x4341);
  } else {
    return word;
  }
}

/// What a step of `centred_codes` is worth. Larger steps would need a factor that float16 cannot hold.
inline constexpr float kCentredStep = 0x1p-9F;

/// The same two codes as exactly (code - 2^(kBits-1)) * kCentredStep. 16 bits are already floats, and stay.
template <class T, int kBits>
__device__ std::uint32_t centred_codes(std::uint32_t word, int index) {
  if constexpr (kBits == 16) {
    return word;
  } else {
    // The constants are given as bits, which the compiler can put into the instruction.
    constexpr bool kHalf = std::is_same_v<T, half>;
    const auto power_of_two = [](int exponent) {
      return 0x10001U * (kHalf ? (exponent + 15) << 10 : (exponent + 127) << 7);
    };
    const std::uint32_t factor =
        power_of_two((kHalf ? 24 : 133) - 9 - (kBits == 4 && index % 2 == 1 ? 4 : 0));
    const std::uint32_t minus_middle = power_of_two(kBits - 1 - 9) | 0x80008000U;
    return bit_cast<std::uint32_t>(__hfma2(bit_cast<Pair<T>>(isolate_codes<kBits>(word, index)),
                                           bit_cast<Pair<T>>(factor), bit_cast<Pair<T>>(minus_middle)));
  }
}

}  // namespace halfbyte::cuda
