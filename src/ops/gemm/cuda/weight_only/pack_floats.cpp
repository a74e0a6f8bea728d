#include "ops/gemm/cuda/weight_only/pack_floats.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/floats.h"
#include "core/minifloats.h"
#include "ops/gemm/cuda/weight_only/float_codes.h"
#include "ops/gemm/cuda/weight_only/packed_channel.h"
#include "weights/matrix.h"

namespace halfbyte::cuda {
namespace {

constexpr std::uint16_t kSmallestNormalHalf = 0x0400;

/// Of the four steps of a half tile of E2M1 codes, the first two have low bytes and the others high ones. In
/// groups of 16, the odd steps have the half tile's second parameter.
struct ScalePlace {
  ScalePlace(const TileLayout& layout, std::int64_t column) {
    const auto step = static_cast<int>(column % kTileColumns / kStepColumns);
    parameter = step / 4 * layout.groups / 2;
    if (layout.bits == 8) return;
    parameter += layout.groups == 4 ? step % 2 : 0;
    byte = step % 4 / 2;
  }

  int parameter = 0;
  int byte = 0;
};

std::uint8_t read_code(const PackedChannel& channel, std::int64_t column) {
  const int bits = channel.layout().bits;
  const std::size_t bit = channel.bit_of(column);
  std::uint32_t word = 0;
  std::memcpy(&word, channel.tile_of(column) + bit / 32 * 4, sizeof word);
  const auto pair = static_cast<int>(bit % 16 >> (bits == 4 ? 2 : 3));
  return code_of_half(bits, float_pair(bits, word, pair) >> column % 2 * 16);
}

float read_scale(const PackedChannel& channel, std::int64_t column) {
  const int bits = channel.layout().bits;
  const ScalePlace place(channel.layout(), column);
  std::uint16_t scale = 0;
  std::memcpy(&scale, channel.parameter(Plane::scales, column, place.parameter) + place.byte, bits / 4);
  return from_float16(bits == 4 ? scale << kScaleByteShift : scale);
}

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
    scales[group] = std::abs(matrix.scales[channel * std::ssize(scales) + group]);
  }
  return scales;
}

}  // namespace

bool stage_float_scales(QuantizedMatrix& matrix, std::int64_t channel, const TileLayout& layout,
                        const StagedChannel& staged, ChannelAffine& affine, int& exponent) {
  const std::vector<double> scales = used_scales(matrix, channel);
  const double largest = std::ranges::max(scales);
  exponent = largest == 0 ? 0 : std::ilogb(largest) - top_scale_exponent(matrix.bits);
  const ChannelScale shared = matrix.channel_scale(channel);
  const double factor = largest == 0 ? 0 : double{shared.multiplier} / shared.divisor;
  affine.scale = static_cast<float>(std::ldexp(factor, exponent - float_code_exponent(matrix.bits)));

  const std::int64_t columns = matrix.columns();
  const double to_stored = std::ldexp(1.0, -exponent);
  bool exact = true;
  for (std::int64_t group = 0; group < std::ssize(scales); ++group) {
    const std::int64_t first = group * matrix.group_size;
    const std::span codes(&matrix.codes[channel * columns + first],
                          std::min(matrix.group_size, columns - first));
    if (scales[group] == 0) {
      std::ranges::fill(codes, 0);
      continue;
    }
    if (matrix.scales[channel * std::ssize(scales) + group] < 0) {
      for (std::uint8_t& code : codes) code ^= 1U << (matrix.bits - 1);
    }
    std::uint16_t stored = to_float16(static_cast<float>(scales[group] * to_stored));
    if (matrix.bits == 4 && stored < kSmallestNormalHalf) stored = 0;  // bfloat16 reads every byte as normal.
    exact = exact && from_float16(stored) == scales[group] * to_stored;

    const ScalePlace place(layout, first);
    std::byte* to = staged.parameter(Plane::scales, first, place.parameter);
    if (matrix.bits == 4) {
      to[place.byte] = static_cast<std::byte>(stored >> kScaleByteShift);
    } else {
      std::memcpy(to, &stored, sizeof stored);
    }
  }
  return exact;
}

void unpack_float_codes(const WeightFormat& format, const PackedImage& image, const ExactParameters& exact,
                        float* weight) {
  const TileLayout layout = TileLayout::of(format);
  const std::int64_t groups = ceil_div(format.columns(), format.group_size);
  const InputOrder order = InputOrder::at(image.order.data(), format);
#pragma omp parallel for
  for (std::int64_t channel = 0; channel < format.out_features; ++channel) {
    const PackedChannel view(layout, image.tiles.data(), channel);
    const ChannelScale shared = exact.channel_scales.empty() ? ChannelScale{} : exact.channel_scales[channel];
    // A layer that adopted its memory has only the image.
    const double from_stored = exact.exponents.empty() ? std::ldexp(double{image.affine[channel].scale},
                                                                    float_code_exponent(layout.bits))
                                                       : std::ldexp(1.0, exact.exponents[channel]);
    for (std::int64_t input = 0; input < format.in_features; ++input) {
      const std::int64_t column = order[input];
      const float scale = exact.scales.empty()
                              ? static_cast<float>(read_scale(view, column) * from_stored)
                              : std::abs(exact.scales[channel * groups + column / format.group_size]);
      weight[channel * format.in_features + input] =
          from_float_code(layout.bits, read_code(view, column)) * shared.applied_to(scale);
    }
  }
}

}  // namespace halfbyte::cuda
