#include "ops/gemm/cuda/weight_only/pack_floats.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "core/floats.h"
#include "core/minifloats.h"
#include "ops/gemm/cuda/weight_only/float_codes.h"
#include "weights/matrix.h"

namespace halfbyte::cuda {
namespace {

constexpr std::uint16_t kSmallestNormalHalf = 0x0400;

/// One channel's share of the tiles.
template <class Byte>
class FloatChannel {
 public:
  FloatChannel(const TileLayout& layout, Byte* tiles, std::int64_t channel)
      : layout_(layout),
        panel_(tiles + layout.tile_offset(channel / kTileChannels, 0)),
        channel_(static_cast<int>(channel % kTileChannels)) {
    for (int column = 0; column < kTileColumns; ++column)
      bits_[column] = code_bit(layout.bits, channel_, column);
  }

  /// The code's place must still be zero.
  void set_code(std::int64_t column, std::uint32_t code) const {
    const std::uint32_t pair = float_half(layout_.bits, code) << column % 2 * 16;
    const std::uint32_t word = read_word(column) | placed_float_pair(layout_.bits, pair, pair_index(column));
    std::memcpy(word_of(column), &word, sizeof word);
  }

  std::uint8_t code(std::int64_t column) const {
    return code_of_half(layout_.bits,
                        float_pair(layout_.bits, read_word(column), pair_index(column)) >> column % 2 * 16);
  }

  /// `scale` is a float16, of which E2M1 codes keep a byte.
  void set_scale(std::int64_t column, std::uint16_t scale) const {
    if (layout_.bits == 4) scale >>= kScaleByteShift;
    std::memcpy(scale_of(column), &scale, layout_.bits / 4);
  }

  float scale(std::int64_t column) const {
    std::uint16_t scale = 0;
    std::memcpy(&scale, scale_of(column), layout_.bits / 4);
    return from_float16(layout_.bits == 4 ? scale << kScaleByteShift : scale);
  }

 private:
  Byte* tile_of(std::int64_t column) const { return panel_ + column / kTileColumns * layout_.tile_bytes(); }
  Byte* word_of(std::int64_t column) const { return tile_of(column) + bits_[column % kTileColumns] / 32 * 4; }
  int pair_index(std::int64_t column) const {
    return static_cast<int>(bits_[column % kTileColumns] % 16 >> (layout_.bits == 4 ? 2 : 3));
  }

  std::uint32_t read_word(std::int64_t column) const {
    std::uint32_t word = 0;
    std::memcpy(&word, word_of(column), sizeof word);
    return word;
  }

  /// Of the four steps of a half tile of E2M1 codes, the first two have low bytes and the others high ones.
  /// In groups of 16, the odd steps have the half tile's second parameter.
  Byte* scale_of(std::int64_t column) const {
    const auto step = static_cast<int>(column % kTileColumns / kStepColumns);
    const int first = step / 4 * layout_.groups / 2;
    if (layout_.bits == 8) return tile_of(column) + layout_.parameter_byte(Plane::scales, first, channel_);
    const int parameter = first + (layout_.groups == 4 ? step % 2 : 0);
    return tile_of(column) + layout_.parameter_byte(Plane::scales, parameter, channel_) + step % 4 / 2;
  }

  TileLayout layout_;
  Byte* panel_;
  int channel_;
  std::array<unsigned, kTileColumns> bits_{};
};

/// The magnitudes of a channel's scales, with 0 for groups of zeros: writers give those any scale.
std::vector<double> used_scales(const QuantizedMatrix& matrix, std::int64_t channel) {
  const auto is_zero = [mask = (1U << (matrix.bits - 1)) - 1](std::uint8_t code) {
    return (code & mask) == 0;
  };
  const std::uint8_t* codes = &matrix.codes[channel * matrix.columns()];
  std::vector<double> scales(matrix.groups());
  for (std::int64_t group = 0; group < std::ssize(scales); ++group) {
    const std::int64_t first = group * matrix.group_size;
    if (std::all_of(codes + first, codes + std::min(first + matrix.group_size, matrix.columns()), is_zero))
      continue;
    scales[group] = std::abs(matrix.scales[channel * matrix.groups() + group]);
  }
  return scales;
}

/// Returns whether the tiles hold the channel's weights exactly.
bool pack_channel(const QuantizedMatrix& matrix, std::int64_t channel, const TileLayout& layout,
                  PackedImage& image, int& exponent) {
  const std::vector<double> scales = used_scales(matrix, channel);
  const double largest = std::ranges::max(scales);
  exponent = largest == 0 ? 0 : std::ilogb(largest) - top_scale_exponent(matrix.bits);
  const ChannelScale shared = matrix.channel_scale(channel);
  const double factor = largest == 0 ? 0 : double{shared.multiplier} / shared.divisor;
  image.affine[channel].scale =
      static_cast<float>(std::ldexp(factor, exponent - float_code_exponent(matrix.bits)));

  const FloatChannel view(layout, image.tiles.data(), channel);
  const std::uint8_t* codes = &matrix.codes[channel * matrix.columns()];
  const double to_stored = std::ldexp(1.0, -exponent);
  bool exact = true;
  for (std::int64_t group = 0; group < std::ssize(scales); ++group) {
    if (scales[group] == 0) continue;
    const std::int64_t first = group * matrix.group_size;
    std::uint16_t stored = to_float16(static_cast<float>(scales[group] * to_stored));
    if (matrix.bits == 4 && stored < kSmallestNormalHalf) stored = 0;  // bfloat16 reads every byte as normal.
    view.set_scale(first, stored);
    exact = exact && from_float16(stored) == scales[group] * to_stored;

    // Stored scales have no sign.
    const unsigned sign = matrix.scales[channel * matrix.groups() + group] < 0 ? 1U << (matrix.bits - 1) : 0;
    const std::int64_t end = std::min(first + matrix.group_size, matrix.columns());
    for (std::int64_t column = first; column < end; ++column) view.set_code(column, codes[column] ^ sign);
  }
  return exact;
}

}  // namespace

void pack_float_codes(const QuantizedMatrix& matrix, PackedImage& image, ExactParameters& exact) {
  const TileLayout layout = TileLayout::of(layouts::format_of(matrix));
  exact = {.channel_scales = matrix.channel_scales, .exponents = std::vector<int>(matrix.out_features)};
  bool scales_exact = true;
  // Channels 2g and 2g + 1 share words, so a thread takes whole tiles.
#pragma omp parallel for schedule(static, kTileChannels) reduction(&& : scales_exact)
  for (std::int64_t channel = 0; channel < matrix.out_features; ++channel) {
    scales_exact = pack_channel(matrix, channel, layout, image, exact.exponents[channel]) && scales_exact;
  }
  if (!scales_exact) exact.scales = matrix.scales;
}

void unpack_float_codes(const WeightFormat& format, const PackedImage& image, const ExactParameters& exact,
                        float* weight) {
  const TileLayout layout = TileLayout::of(format);
  const std::int64_t groups = ceil_div(format.columns(), format.group_size);
  const InputOrder order = InputOrder::at(image.order.data(), format);
#pragma omp parallel for
  for (std::int64_t channel = 0; channel < format.out_features; ++channel) {
    const FloatChannel view(layout, image.tiles.data(), channel);
    const ChannelScale shared = exact.channel_scales.empty() ? ChannelScale{} : exact.channel_scales[channel];
    // A layer that adopted its memory has only the image.
    const double from_stored = exact.exponents.empty() ? std::ldexp(double{image.affine[channel].scale},
                                                                    float_code_exponent(layout.bits))
                                                       : std::ldexp(1.0, exact.exponents[channel]);
    for (std::int64_t input = 0; input < format.in_features; ++input) {
      const std::int64_t column = order[input];
      const float scale = exact.scales.empty()
                              ? static_cast<float>(view.scale(column) * from_stored)
                              : std::abs(exact.scales[channel * groups + column / format.group_size]);
      weight[channel * format.in_features + input] =
          from_float_code(layout.bits, view.code(column)) * shared.applied_to(scale);
    }
  }
}

}  // namespace halfbyte::cuda
