#include "ops/gemm/cuda/weight_only/pack.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/check.h"
#include "core/floats.h"
#include "ops/gemm/cuda/weight_only/pack_floats.h"
#include "weights/matrix.h"

namespace halfbyte::cuda {
namespace {

/// A code with no bits but the lowest is this much as a float16.
constexpr int kCodeExponent = -24;

std::uint16_t read16(const std::byte* at) {
  std::uint16_t value = 0;
  std::memcpy(&value, at, sizeof value);
  return value;
}

void write16(std::byte* at, std::uint16_t value) { std::memcpy(at, &value, sizeof value); }

/// One channel's share of the tiles.
template <class Byte>
class ChannelView {
 public:
  ChannelView(const TileLayout& layout, Byte* tiles, std::int64_t channel)
      : layout_(layout),
        panel_(tiles + layout.tile_offset(channel / kTileChannels, 0)),
        channel_(static_cast<int>(channel % kTileChannels)) {
    for (int column = 0; column < kTileColumns; ++column)
      bits_[column] = code_bit(layout.bits, channel_, column);
  }

  /// The code's place must still be zero.
  void set_code(std::int64_t column, unsigned code) const {
    Byte* half = code_half(column);
    write16(half, read16(half) | code << bits_[column % kTileColumns] % 16);
  }

  unsigned code(std::int64_t column) const {
    return read16(code_half(column)) >> bits_[column % kTileColumns] % 16 & ((1U << layout_.bits) - 1);
  }

  Byte* parameter(Plane plane, std::int64_t group) const {
    return panel_ + group / layout_.groups * layout_.tile_bytes() +
           layout_.parameter_byte(plane, static_cast<int>(group % layout_.groups), channel_);
  }

  int unit() const { return code_unit(layout_.bits, channel_); }

 private:
  Byte* code_half(std::int64_t column) const {
    return panel_ + column / kTileColumns * layout_.tile_bytes() + bits_[column % kTileColumns] / 16 * 2;
  }

  TileLayout layout_;
  Byte* panel_;
  int channel_;
  std::array<unsigned, kTileColumns> bits_{};
};

PackedImage image_with_bias(const WeightFormat& format, std::span<const float> bias) {
  PackedImage image = blank_image(format);
  for (std::size_t n = 0; n < bias.size(); ++n) image.affine[n].bias = bias[n];
  return image;
}

/// The power of two that takes a channel's largest parameter to the top of float16's range.
int normalizing_exponent(const QuantizedMatrix& matrix, std::int64_t channel) {
  double largest = 0;
  for (std::int64_t i = channel * matrix.groups(); i < (channel + 1) * matrix.groups(); ++i) {
    largest = std::max<double>(largest, std::abs(matrix.scales[i]));
    if (!matrix.offsets.empty()) largest = std::max(largest, std::abs(matrix.offsets[i]) * 0x1p-16);
  }
  if (largest == 0) return 0;
  int exponent = 15 - std::ilogb(largest);
  if (std::ldexp(largest, exponent) > 65504) --exponent;
  // Beyond these bounds, float32 could not hold the factor that undoes it.
  return std::clamp(exponent, -kCodeExponent - 127, -kCodeExponent + 122);
}

/// Returns whether the tiles hold the channel's scales exactly.
bool pack_channel(const QuantizedMatrix& matrix, std::int64_t channel, const TileLayout& layout,
                  PackedImage& image) {
  const ChannelView view(layout, image.tiles.data(), channel);
  const std::int64_t columns = matrix.columns();
  const std::uint8_t* codes = &matrix.codes[channel * columns];
  for (std::int64_t column = 0; column < columns; ++column) view.set_code(column, codes[column]);

  const int exponent = normalizing_exponent(matrix, channel);
  const double to_stored = std::ldexp(1.0, exponent);
  const double to_weight = std::ldexp(to_stored, kCodeExponent) * view.unit();
  image.affine[channel].scale = static_cast<float>(1 / to_weight);

  bool exact = true;
  for (std::int64_t group = 0; group < matrix.groups(); ++group) {
    const std::int64_t i = channel * matrix.groups() + group;
    const double scale = matrix.scales[i];
    const std::uint16_t stored = to_float16(static_cast<float>(scale * to_stored));
    write16(view.parameter(Plane::scales, group), stored);
    exact = exact && from_float16(stored) == scale * to_stored;
    if (!layout.has(Plane::zeros)) continue;

    // An offset becomes the nearest integer zero and a small remainder, which loses nothing when it is
    // rounded.
    double zero = matrix.zeros.empty() ? 0 : matrix.zeros[i];
    if (layout.has(Plane::offsets)) {
      if (scale != 0)
        zero = std::clamp(std::round(-matrix.offsets[i] / scale), 0.0, (1 << layout.bits) - 1.0);
      write16(view.parameter(Plane::offsets, group),
              to_float16(static_cast<float>((matrix.offsets[i] + zero * scale) * to_weight)));
    }
    write16(view.parameter(Plane::zeros, group), static_cast<std::uint16_t>(zero * view.unit()));
  }
  return exact;
}

void pack_integer_codes(const QuantizedMatrix& matrix, PackedImage& image, ExactParameters& exact) {
  const TileLayout layout = TileLayout::of(layouts::format_of(matrix));
  bool scales_exact = true;
  // Channels 2g and 2g + 1 share words, so a thread takes whole tiles.
#pragma omp parallel for schedule(static, kTileChannels) reduction(&& : scales_exact)
  for (std::int64_t channel = 0; channel < matrix.out_features; ++channel) {
    scales_exact = pack_channel(matrix, channel, layout, image) && scales_exact;
  }
  exact = {scales_exact ? std::vector<float>() : matrix.scales, matrix.offsets};

  const auto overflows = [](float scale) { return std::abs(scale) >= 0x1p118F; };
  if (const auto scale = std::ranges::find_if(matrix.scales, overflows); scale != matrix.scales.end()) {
    fail("scales: expected magnitudes below 2^118 on a GPU, found ", *scale);
  }
}

PackedImage pack_in_kernel_groups(const QuantizedMatrix& matrix, std::span<const float> bias,
                                  ExactParameters& exact) {
  const WeightFormat format = layouts::format_of(matrix);
  PackedImage image = image_with_bias(format, bias);
  (matrix.float_codes ? pack_float_codes : pack_integer_codes)(matrix, image, exact);
  image.order = pack_order(format, matrix.input_order);
  return image;
}

}  // namespace

WeightStorage::WeightStorage(const LinearFormat& source)
    : format(layouts::kernel_format(source, smallest_group(source.element), largest_group(source.element))),
      layout(TileLayout::of(format)),
      affine_offset(source.matrices * layout.bytes()),
      order_offset(affine_offset + source.matrices * affine_bytes()),
      bytes(order_offset + sizeof(std::uint16_t) * InputOrder::size(format)) {}

PackedImage blank_image(const WeightFormat& format) {
  const TileLayout layout = TileLayout::of(format);
  return {std::vector<std::byte>(layout.bytes()),
          std::vector<ChannelAffine>(std::int64_t{layout.channel_tiles} * kTileChannels, {1, 0}),
          std::vector<std::uint16_t>(InputOrder::size(format))};
}

std::vector<std::uint16_t> pack_order(const WeightFormat& format, std::span<const std::int32_t> input_order) {
  std::vector<std::uint16_t> order(InputOrder::size(format));
  for (std::size_t column = 0; column < input_order.size(); ++column) {
    const std::int32_t input = input_order[column];
    if (input < 0) continue;
    order[input] = static_cast<std::uint16_t>(column);
    if (InputOrder::has_high(format))
      order[InputOrder::pitch(format) + input] = static_cast<std::uint16_t>(column >> 16);
  }
  return order;
}

PackedImage pack_quantized(const QuantizedMatrix& matrix, std::span<const float> bias,
                           ExactParameters& exact) {
  const WeightFormat format = layouts::format_of(matrix);
  const int smallest = smallest_group(format.element);
  const int largest = largest_group(format.element);
  if (!layouts::is_kernel_format(matrix, smallest, largest)) {
    return pack_in_kernel_groups(layouts::to_kernel_format(matrix, smallest, largest), bias, exact);
  }
  return pack_in_kernel_groups(matrix, bias, exact);
}

PackedImage pack_dense(const TensorView& weight, std::span<const float> bias, DType dtype) {
  const std::int64_t channels = weight.shape[0];
  const std::int64_t columns = weight.shape[1];
  const WeightFormat format = dense_format(weight, dtype);
  const TileLayout layout = TileLayout::of(format);
  PackedImage image = image_with_bias(format, bias);
  float overflowing = 0;
#pragma omp parallel for schedule(static, kTileChannels) reduction(max : overflowing)
  for (std::int64_t channel = 0; channel < channels; ++channel) {
    const ChannelView view(layout, image.tiles.data(), channel);
    for (std::int64_t column = 0; column < columns; ++column) {
      const float value = load_float(weight.data, weight.dtype, channel * columns + column);
      const std::uint16_t bits = to_16_bits(value, dtype);
      if (std::isinf(from_16_bits(bits, dtype)) && std::isfinite(value)) overflowing = std::abs(value);
      view.set_code(column, bits);
    }
  }
  if (overflowing > 0)
    fail("weight: expected values that fit ", to_string(dtype), ", found a magnitude of ", overflowing);
  return image;
}

void unpack_weights(const WeightFormat& format, const PackedImage& image, const ExactParameters& exact,
                    float* weight) {
  if (format.float_codes()) return unpack_float_codes(format, image, exact, weight);
  const TileLayout layout = TileLayout::of(format);
  const std::int64_t columns = format.columns();
  const InputOrder order = InputOrder::at(image.order.data(), format);
#pragma omp parallel for
  for (std::int64_t channel = 0; channel < format.out_features; ++channel) {
    const ChannelView view(layout, image.tiles.data(), channel);
    const double from_stored = std::ldexp(double{image.affine[channel].scale} * view.unit(), kCodeExponent);
    const auto value = [&](std::int64_t column) -> double {
      const auto code = static_cast<std::uint16_t>(view.code(column));
      if (format.dense()) return from_16_bits(code, format.dense_dtype());
      const std::int64_t group = column / format.group_size;
      const std::int64_t i = channel * ceil_div(columns, format.group_size) + group;
      const double scale = exact.scales.empty()
                               ? from_float16(read16(view.parameter(Plane::scales, group))) * from_stored
                               : exact.scales[i];
      if (!exact.offsets.empty()) return code * scale + exact.offsets[i];
      const int zero = layout.has(Plane::zeros) ? read16(view.parameter(Plane::zeros, group)) / view.unit()
                                                : 1 << (layout.bits - 1);
      return (code - zero) * scale;
    };
    for (std::int64_t input = 0; input < format.in_features; ++input) {
      weight[channel * format.in_features + input] = static_cast<float>(value(order[input]));
    }
  }
}

}  // namespace halfbyte::cuda
