#include "ops/gemm/cuda/weight_only/pack.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/check.h"
#include "core/floats.h"
#include "device/cpu/threads.h"
#include "ops/gemm/cuda/weight_only/pack_floats.h"
#include "ops/gemm/cuda/weight_only/packed_channel.h"
#include "weights/find.h"
#include "weights/matrix.h"
#include "weights/slice.h"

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

std::uint16_t read_code(const PackedChannel& channel, std::int64_t column) {
  const std::size_t bit = channel.bit_of(column);
  return read16(channel.tile_of(column) + bit / 16 * 2) >> bit % 16 & ((1U << channel.layout().bits) - 1);
}

/// The power of two that takes a channel's largest parameter to the top of float16's range.
int normalizing_exponent(const QuantizedMatrix& matrix, std::int64_t channel) {
  double largest = 0;
  const std::int64_t groups = matrix.groups();
  for (std::int64_t i = channel * groups; i < (channel + 1) * groups; ++i) {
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
bool stage_integer_scales(const QuantizedMatrix& matrix, std::int64_t channel, const TileLayout& layout,
                          const StagedChannel& staged, ChannelAffine& affine) {
  const int unit = code_unit(layout.bits, staged.channel());
  const double to_stored = std::ldexp(1.0, normalizing_exponent(matrix, channel));
  const double to_weight = std::ldexp(to_stored, kCodeExponent) * unit;
  affine.scale = static_cast<float>(1 / to_weight);

  bool exact = true;
  const std::int64_t groups = matrix.groups();
  for (std::int64_t group = 0; group < groups; ++group) {
    const auto write = [&](Plane plane, std::uint16_t value) {
      const auto within_tile = static_cast<int>(group & (layout.groups - 1));
      write16(staged.parameter(plane, group * matrix.group_size, within_tile), value);
    };
    const std::int64_t i = channel * groups + group;
    const double scale = matrix.scales[i];
    const std::uint16_t stored = to_float16(static_cast<float>(scale * to_stored));
    write(Plane::scales, stored);
    exact = exact && from_float16(stored) == scale * to_stored;
    if (!layout.has(Plane::zeros)) continue;

    // An offset becomes the nearest integer zero and a small remainder, which loses nothing when it is
    // rounded.
    double zero = matrix.zeros.empty() ? 0 : matrix.zeros[i];
    if (layout.has(Plane::offsets)) {
      if (scale != 0)
        zero = std::clamp(std::round(-matrix.offsets[i] / scale), 0.0, (1 << layout.bits) - 1.0);
      write(Plane::offsets, to_float16(static_cast<float>((matrix.offsets[i] + zero * scale) * to_weight)));
    }
    write(Plane::zeros, static_cast<std::uint16_t>(zero * unit));
  }
  return exact;
}

void check_integer_scales(std::span<const float> scales) {
  const auto overflows = [scales](std::int64_t i) { return std::abs(scales[i]) >= 0x1p118F; };
  if (const std::int64_t at = layouts::find_fault(std::ssize(scales), overflows); at >= 0)
    fail("scales: expected magnitudes below 2^118 on a GPU, found ", scales[at]);
}

QuantizedMatrix in_kernel_groups(QuantizedMatrix matrix) {
  const Element element = layouts::format_of(matrix).element;
  if (layouts::is_kernel_format(matrix, smallest_group(element), largest_group(element))) return matrix;
  return layouts::to_kernel_format(matrix, smallest_group(element), largest_group(element));
}

/// Zeroes all that the matrix's own codes may not fill: the parameters, and the tiles at its edges.
void clear_panel(const WeightFormat& format, const TileLayout& staged, std::int64_t first_channel,
                 std::byte* panel) {
  const std::int64_t whole_tiles =
      first_channel + kTileChannels <= format.out_features ? format.columns() / kTileColumns : 0;
  for (int tile = 0; tile < staged.k_blocks; ++tile) {
    const int kept = tile < whole_tiles ? code_bytes(staged.bits) : 0;
    std::memset(panel + staged.tile_offset(0, tile) + kept, 0, staged.tile_bytes() - kept);
  }
}

PackedTables blank_tables(const WeightFormat& format) {
  return {std::vector<ChannelAffine>(round_up(format.out_features, kTileChannels), {1, 0}),
          std::vector<std::uint16_t>(InputOrder::size(format))};
}

}  // namespace

WeightStorage::WeightStorage(const LinearFormat& source)
    : format(layouts::kernel_format(source, smallest_group(source.element), largest_group(source.element))),
      layout(TileLayout::of(format)),
      affine_offset(source.matrices * layout.bytes()),
      order_offset(affine_offset + source.matrices * affine_bytes()),
      bytes(order_offset + sizeof(std::uint16_t) * InputOrder::size(format)) {}

PackedImage blank_image(const WeightFormat& format) {
  return {blank_tables(format), std::vector<std::byte>(TileLayout::of(format).bytes())};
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

TileStager::TileStager(const WeightStorage& storage, const ops::HostMatrix& matrix,
                       const layouts::CodeReader& codes)
    : format_(storage.format),
      layout_(storage.layout),
      matrix_(matrix),
      codes_(codes),
      tables_(blank_tables(format_)),
      exponents_(format_.float_codes() ? format_.out_features : 0) {
  for (std::size_t n = 0; n < matrix.bias.size(); ++n) tables_.affine[n].bias = matrix.bias[n];
  if (format_.dense()) return;
  if (!format_.float_codes()) check_integer_scales(matrix.codes->scales);
  tables_.order =
      pack_order(format_, in_kernel_groups(layouts::slice_outputs(*matrix.codes, 0, 1)).input_order);
}

void TileStager::stage(int first_panel, int panels, std::byte* staged) {
  // A thread's codes stay in its cache, and are enough outputs to use whole lines of a transposed packing.
  constexpr std::int64_t kRunPanels = 4;
  const TileLayout layout = staged_layout(layout_);
  cpu::for_each_row(ceil_div(panels, kRunPanels), layout.tile_offset(kRunPanels, 0), [&](std::int64_t run) {
    const std::int64_t begin = run * kRunPanels;
    const std::int64_t end = std::min<std::int64_t>(begin + kRunPanels, panels);
    for (std::int64_t panel = begin; panel < end; ++panel)
      clear_panel(format_, layout, (first_panel + panel) * kTileChannels,
                  staged + layout.tile_offset(panel, 0));
    const std::int64_t first = (first_panel + begin) * kTileChannels;
    const layouts::Range channels{first,
                                  std::min((end - begin) * kTileChannels, format_.out_features - first)};
    if (format_.dense()) return stage_dense(channels, staged + layout.tile_offset(begin, 0));
    stage_codes(channels, staged + layout.tile_offset(begin, 0));
  });
}

void TileStager::stage_codes(layouts::Range channels, std::byte* staged) {
  QuantizedMatrix run = in_kernel_groups(layouts::read_outputs(*matrix_.codes, codes_, channels));
  bool exact = true;
  for (std::int64_t n = 0; n < channels.count; ++n) {
    const StagedChannel channel(layout_, staged, n);
    ChannelAffine& affine = tables_.affine[channels.first + n];
    exact &= run.float_codes
                 ? stage_float_scales(run, n, layout_, channel, affine, exponents_[channels.first + n])
                 : stage_integer_scales(run, n, layout_, channel, affine);
    channel.set_codes(&run.codes[n * run.columns()], run.columns());
  }
  if (!exact) scales_exact_ = false;
}

void TileStager::stage_dense(layouts::Range channels, std::byte* staged) const {
  const TensorView& weight = matrix_.dense;
  const DType dtype = format_.dense_dtype();
  const std::int64_t columns = format_.in_features;
  std::vector<std::uint16_t> converted(weight.dtype == dtype ? 0 : columns);
  for (std::int64_t n = 0; n < channels.count; ++n) {
    const void* row = weight.slice(0, channels.first + n, 1).data;
    for (std::int64_t column = 0; column < std::ssize(converted); ++column) {
      const float value = load_float(row, weight.dtype, column);
      converted[column] = to_16_bits(value, dtype);
      if (std::isinf(from_16_bits(converted[column], dtype)) && std::isfinite(value))
        fail("weight: expected values that fit ", to_string(dtype), ", found a magnitude of ",
             std::abs(value));
    }
    StagedChannel(layout_, staged, n).set_codes(converted.empty() ? row : converted.data(), columns);
  }
}

ExactParameters TileStager::exact_parameters() const {
  if (format_.dense()) return {};
  const QuantizedMatrix& matrix = *matrix_.codes;
  ExactParameters exact{.channel_scales = matrix.channel_scales, .exponents = exponents_};
  if (scales_exact_ && matrix.offsets.empty()) return exact;
  QuantizedMatrix tables = in_kernel_groups({.out_features = matrix.out_features,
                                             .in_features = matrix.in_features,
                                             .bits = matrix.bits,
                                             .group_size = matrix.group_size,
                                             .scales = matrix.scales,
                                             .offsets = matrix.offsets,
                                             .input_order = matrix.input_order,
                                             .float_codes = matrix.float_codes});
  if (!scales_exact_) exact.scales = std::move(tables.scales);
  exact.offsets = std::move(tables.offsets);
  return exact;
}

void unpack_weights(const WeightFormat& format, const PackedImage& image, const ExactParameters& exact,
                    float* weight) {
  if (format.float_codes()) return unpack_float_codes(format, image, exact, weight);
  const TileLayout layout = TileLayout::of(format);
  const std::int64_t columns = format.columns();
  const InputOrder order = InputOrder::at(image.order.data(), format);
#pragma omp parallel for
  for (std::int64_t channel = 0; channel < format.out_features; ++channel) {
    const PackedChannel view(layout, image.tiles.data(), channel);
    const double from_stored = std::ldexp(double{image.affine[channel].scale} * view.unit(), kCodeExponent);
    const auto value = [&](std::int64_t column) -> double {
      const std::uint16_t code = read_code(view, column);
      if (format.dense()) return from_16_bits(code, format.dense_dtype());
      const std::int64_t group = column / format.group_size;
      const std::int64_t i = channel * ceil_div(columns, format.group_size) + group;
      const auto parameter = [&](Plane plane) {
        return read16(view.parameter(plane, column, static_cast<int>(group % layout.groups)));
      };
      const double scale =
          exact.scales.empty() ? from_float16(parameter(Plane::scales)) * from_stored : exact.scales[i];
      if (!exact.offsets.empty()) return code * scale + exact.offsets[i];
      const int zero =
          layout.has(Plane::zeros) ? parameter(Plane::zeros) / view.unit() : 1 << (layout.bits - 1);
      return (code - zero) * scale;
    };
    for (std::int64_t input = 0; input < format.in_features; ++input) {
      weight[channel * format.in_features + input] = static_cast<float>(value(order[input]));
    }
  }
}

}  // namespace halfbyte::cuda
