// Where Nunchaku keeps each value. Its tensors are laid out as the operands of the `mma` instructions that
// read them, whatever their declared shapes say.
#pragma once

#include <cstdint>

#include "halfbyte/nunchaku.h"

namespace halfbyte::layouts {

/// A layer's kind and padded sizes, and the position of each plain element in its flat tensor.
struct NunchakuLayout {
  enum class Kind { int4, nvfp4, w8a8 };

  static constexpr std::int64_t kSizeMultiple = 128;
  static constexpr std::int64_t kRankMultiple = 16;

  Kind kind = Kind::int4;
  DType dtype = DType::bfloat16;
  std::int64_t outputs = 0;
  std::int64_t inputs = 0;
  std::int64_t rank = 0;

  /// In 32-bit words: the one with the 4-bit codes of inputs k to k + 7, lowest nibble first.
  constexpr std::int64_t word_of_nibbles(std::int64_t n, std::int64_t k) const {
    return (n / 128 * (inputs / 64) + k / 64) * 1024 + word_in_tile(n, k % 64 / 8);
  }

  /// In 32-bit words: the one with the 8-bit codes of inputs k to k + 3.
  constexpr std::int64_t word_of_bytes(std::int64_t n, std::int64_t k) const {
    return (n / 128 * (inputs / 32) + k / 32) * 1024 + word_in_tile(n, k % 32 / 4);
  }

  /// In a bias, a smoothing factor or a vector of channel scales.
  static constexpr std::int64_t in_vector(std::int64_t i) {
    return i / 16 * 16 + i % 8 / 2 * 4 + i % 16 / 8 * 2 + i % 2;
  }

  constexpr std::int64_t scale(std::int64_t n, std::int64_t group) const {
    if (kind == Kind::w8a8) return in_vector(n);
    if (kind == Kind::int4) return (n / 128 * (inputs / 64) + group) * 128 + in_vector(n % 128);
    return (n / 128 * (inputs / 64) + group / 4) * 512 + n % 8 * 64 + n % 32 / 8 * 16 + n % 128 / 32 * 4 +
           group % 4;
  }

  constexpr std::int64_t up(std::int64_t n, std::int64_t r) const {
    return (n / 16 * (rank / 16) + r / 16) * 256 + in_low_rank_tile(n % 16, r % 16);
  }

  constexpr std::int64_t down(std::int64_t r, std::int64_t k) const {
    return (k / 16 * (rank / 16) + r / 16) * 256 + in_low_rank_tile(r % 16, k % 16);
  }

 private:
  /// A tile has 128 outputs of 8 words.
  static constexpr std::int64_t word_in_tile(std::int64_t n, std::int64_t word) {
    return n % 128 / 16 * 128 + n % 8 * 16 + word % 4 * 4 + n % 16 / 8 * 2 + word / 4;
  }

  static constexpr std::int64_t in_low_rank_tile(std::int64_t row, std::int64_t column) {
    return row % 8 * 32 + column % 8 / 2 * 8 + row / 8 * 4 + column / 8 * 2 + column % 2;
  }
};

/// Throws a CheckpointError unless the tensors' types and shapes agree with each other and with the sizes.
NunchakuLayout checked_layout(const NunchakuTensors& layer);

/// Checks the tensors as `checked_layout` does. Returns a matrix with the layer's sizes and no values.
QuantizedMatrix checked_sizes(const NunchakuW4A16Tensors& layer);

}  // namespace halfbyte::layouts
