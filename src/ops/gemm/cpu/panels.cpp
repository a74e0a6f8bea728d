#include "ops/gemm/cpu/panels.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "core/arithmetic.h"
#include "core/floats.h"
#include "device/cpu/threads.h"
#include "ops/gemm/backends.h"
#include "weights/code_values.h"
#include "weights/matrix.h"

namespace halfbyte::cpu {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr int kSmallestGroup = 16;

/// The narrowest type that holds every scale and offset exactly. Zeros are exact in all three.
DType narrowest_dtype(std::span<const ops::HostMatrix> matrices) {
  for (const DType dtype : {DType::float16, DType::bfloat16}) {
    const auto exact = [dtype](float value) { return value == round_to_dtype(value, dtype); };
    const auto fits = [&](const ops::HostMatrix& matrix) {
      return std::ranges::all_of(matrix.codes->scales, exact) &&
             std::ranges::all_of(matrix.codes->offsets, exact);
    };
    if (std::ranges::all_of(matrices, fits)) return dtype;
  }
  return DType::float32;
}

/// Has `pack_channel(n)` fill in each channel. Padding is zero.
template <class PackChannel>
void fill_panels(const PackedWeights& weights, PackChannel pack_channel) {
  const PanelLayout& layout = weights.layout;
  parallel_for(layout.panels, layout.panel_bytes, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t n = begin * kPanelChannels; n < end * kPanelChannels; ++n) {
      if (n % kPanelChannels == 0) std::memset(weights.panel(n / kPanelChannels), 0, layout.panel_bytes);
      if (n < layout.format.out_features) pack_channel(n);
    }
  });
}

/// One channel's part of one group.
struct GroupSlot {
  GroupSlot(const PackedWeights& weights, std::int64_t channel, std::int64_t group) {
    const PanelLayout& layout = weights.layout;
    std::byte* start = weights.group(channel / kPanelChannels, group);
    header = start + channel % kPanelChannels * size_of(layout.scale_dtype);
    words = start + layout.header_bytes + channel % kPanelChannels * word_bytes(layout.format.element);
    first_column = group * layout.format.group_size;
    columns = std::min(layout.format.group_size, layout.format.columns() - first_column);
  }

  std::byte* header;  ///< Element 0 is the scale, element kPanelChannels the zero or offset.
  std::byte* words;
  std::int64_t first_column;
  std::int64_t columns;
};

void pack_codes(const std::uint8_t* codes, std::int64_t count, int bits, std::byte* words) {
  const int word_columns = 32 / bits;
  for (std::int64_t c = 0; c < count; c += word_columns, words += kWordRowBytes) {
    std::uint64_t bytes = 0;
    if (count - c >= 8) {
      std::memcpy(&bytes, codes + c, 8);
    } else {
      std::memcpy(&bytes, codes + c, count - c);
    }
    const auto word = static_cast<std::uint32_t>(bits == 4 ? bytes | (bytes >> 32 << 4) : bytes);
    std::memcpy(words, &word, sizeof word);
  }
}

int code_at(const std::byte* words, std::int64_t column, int bits) {
  if (bits == 8) return std::to_integer<int>(words[column / 4 * kWordRowBytes + column % 4]);
  return (std::to_integer<int>(words[column / 8 * kWordRowBytes + column % 4]) >> (column & 4)) & 15;
}

/// The place of an E4M3 code, from its channel's first word.
std::int64_t e4m3_byte(std::int64_t column) { return column / 2 * kPanelChannels * 2 + column % 2; }

void read_float_channel(const PackedWeights& weights, std::int64_t channel, void* out, DType dtype) {
  const WeightFormat& format = weights.layout.format;
  for (std::int64_t group = 0; group * format.group_size < format.columns(); ++group) {
    const GroupSlot slot(weights, channel, group);
    const float scale =
        weights.channel_scales[channel].applied_to(load_float(slot.header, weights.layout.scale_dtype, 0));
    for (std::int64_t c = 0; c < slot.columns; ++c) {
      const std::int64_t column = slot.first_column + c;
      const std::int64_t input = weights.input_order.empty() ? column : weights.input_order[column];
      if (input < 0) continue;
      const float value = format.bits() == 4
                              ? from_e2m1(code_at(slot.words, c, 4))
                              : from_e4m3(std::to_integer<std::uint8_t>(slot.words[e4m3_byte(c)]));
      store_float(out, dtype, input, value * scale);
    }
  }
}

void read_quantized_channel(const PackedWeights& weights, std::int64_t channel, void* out, DType dtype) {
  const WeightFormat& format = weights.layout.format;
  for (std::int64_t group = 0; group * format.group_size < format.columns(); ++group) {
    const GroupSlot slot(weights, channel, group);
    const auto header = [&](int index) { return load_float(slot.header, weights.layout.scale_dtype, index); };
    const double scale = header(0);
    const double offset = format.zero_kind == ZeroKind::offset ? header(kPanelChannels) : 0;
    double zero = format.zero_kind == ZeroKind::symmetric ? 1 << (format.bits() - 1) : 0;
    if (format.zero_kind == ZeroKind::integer) zero = header(kPanelChannels);
    for (std::int64_t c = 0; c < slot.columns; ++c) {
      const std::int64_t column = slot.first_column + c;
      const std::int64_t input = weights.input_order.empty() ? column : weights.input_order[column];
      if (input < 0) continue;
      const double weight = (code_at(slot.words, c, format.bits()) - zero) * scale + offset;
      store_float(out, dtype, input, static_cast<float>(weight));
    }
  }
}

void read_dense_channel(const PackedWeights& weights, std::int64_t channel, void* out, DType dtype) {
  const WeightFormat& format = weights.layout.format;
  const std::byte* panel = weights.panel(channel / kPanelChannels);
  for (std::int64_t k = 0; k < format.in_features; ++k) {
    store_float(out, dtype, k,
                load_float(panel, format.dense_dtype(), k * kPanelChannels + channel % kPanelChannels));
  }
}

void read_channel(const PackedWeights& weights, std::int64_t channel, void* out, DType dtype) {
  if (!weights.channel_scales.empty()) return read_float_channel(weights, channel, out, dtype);
  (weights.layout.format.dense() ? read_dense_channel : read_quantized_channel)(weights, channel, out, dtype);
}

template <std::size_t kBytes>
void pack_dense_channel(const PackedWeights& weights, const TensorView& source, std::int64_t channel) {
  const auto* from = static_cast<const std::byte*>(source.data) + channel * source.shape[1] * kBytes;
  std::byte* to = weights.panel(channel / kPanelChannels) + channel % kPanelChannels * kBytes;
  for (std::int64_t k = 0; k < source.shape[1]; ++k) {
    std::memcpy(to + k * kPanelChannels * kBytes, from + k * kBytes, kBytes);
  }
}

/// `matrix` is in kernel groups.
void pack_quantized(const QuantizedMatrix& matrix, PackedWeights& weights) {
  const DType dtype = weights.layout.scale_dtype;
  const std::int64_t groups = matrix.groups();
  weights.input_order = matrix.input_order;
  fill_panels(weights, [&](std::int64_t n) {
    for (std::int64_t j = 0, index = n * groups; j < groups; ++j, ++index) {
      const GroupSlot slot(weights, n, j);
      store_float(slot.header, dtype, 0, matrix.scales[index]);
      if (!matrix.zeros.empty()) store_float(slot.header, dtype, kPanelChannels, matrix.zeros[index]);
      if (!matrix.offsets.empty()) store_float(slot.header, dtype, kPanelChannels, matrix.offsets[index]);
      const std::uint8_t* codes = &matrix.codes[n * matrix.columns() + slot.first_column];
      if (weights.layout.format.element == Element::e4m3) {
        for (std::int64_t c = 0; c < slot.columns; ++c) slot.words[e4m3_byte(c)] = std::byte{codes[c]};
      } else {
        pack_codes(codes, slot.columns, matrix.bits, slot.words);
      }
    }
  });
  if (!matrix.float_codes) return;
  weights.sum_factors.resize(weights.layout.panels * kPanelChannels);
  for (std::int64_t n = 0; n < matrix.out_features; ++n) {
    weights.channel_scales.push_back(matrix.channel_scale(n));
    weights.sum_factors[n] = matrix.channel_scale(n).applied_to(float_code_unit(matrix.bits));
  }
}

}  // namespace

PanelLayout::PanelLayout(const WeightFormat& source, DType scale_dtype, int largest_group)
    : format(layouts::kernel_format(source, kSmallestGroup, largest_group)), scale_dtype(scale_dtype) {
  if (!format.dense()) {
    block_columns = std::min(kBlockColumns, static_cast<int>(format.group_size));
    group_blocks = static_cast<int>(format.group_size) / block_columns;
    header_bytes = kPanelChannels * size_of(scale_dtype) * (format.zero_kind == ZeroKind::symmetric ? 1 : 2);
  }
  block_bytes = kPanelChannels * block_columns * format.bits() / 8;
  blocks = ceil_div(format.columns(), block_columns);
  panels = ceil_div(format.out_features, kPanelChannels);
  panel_bytes = blocks * block_bytes + ceil_div(blocks, group_blocks) * header_bytes;
}

std::vector<PackedWeights> pack_panels(std::span<const ops::HostMatrix> matrices, const WeightFormat& format,
                                       const LinearOptions& options, int largest_group) {
  const PanelLayout layout(format, format.dense() ? format.dense_dtype() : narrowest_dtype(matrices),
                           largest_group);
  const std::shared_ptr<void> memory = ops::allocate_weights(matrices.size() * layout.bytes(), options);
  std::vector<PackedWeights> packed;
  for (const ops::HostMatrix& matrix : matrices) {
    std::byte* start = static_cast<std::byte*>(memory.get()) + packed.size() * layout.bytes();
    PackedWeights& weights = packed.emplace_back(PackedWeights{layout, {memory, start}});
    weights.bias.assign(matrix.bias.begin(), matrix.bias.end());
    weights.bias.resize(round_up(matrix.bias.size(), kPanelChannels));
    if (format.dense()) {
      const auto pack_channel = format.bits() == 32 ? pack_dense_channel<4> : pack_dense_channel<2>;
      fill_panels(weights, [&](std::int64_t n) { pack_channel(weights, matrix.dense, n); });
    } else if (layouts::is_kernel_format(*matrix.codes, kSmallestGroup, largest_group)) {
      pack_quantized(*matrix.codes, weights);
    } else {
      pack_quantized(layouts::to_kernel_format(*matrix.codes, kSmallestGroup, largest_group), weights);
    }
  }
  return packed;
}

void unpack_codes(const PackedWeights& weights, QuantizedMatrix& matrix) {
  const std::int64_t inputs = matrix.in_features;
  matrix.codes.resize(matrix.out_features * inputs);
  matrix.scales.resize(matrix.out_features * matrix.groups());
  for_each_row(matrix.out_features, 2 * inputs, [&](std::int64_t n) {
    for (std::int64_t group = 0; group * weights.layout.format.group_size < inputs; ++group) {
      const GroupSlot slot(weights, n, group);
      matrix.scales[n * matrix.groups() + slot.first_column / matrix.group_size] =
          load_float(slot.header, weights.layout.scale_dtype, 0);
      for (std::int64_t c = 0; c < std::min(slot.columns, inputs - slot.first_column); ++c) {
        matrix.codes[n * inputs + slot.first_column + c] =
            static_cast<std::uint8_t>(code_at(slot.words, c, matrix.bits));
      }
    }
  });
}

void dequantize(const PackedWeights& weights, float* out) {
  const WeightFormat& format = weights.layout.format;
  for_each_row(format.out_features, format.in_features, [&](std::int64_t n) {
    read_channel(weights, n, out + n * format.in_features, DType::float32);
  });
}

void gather_rows(const PackedWeights& weights, const GatherCall& call) {
  for_each_row(call.out.shape[0], 4 * call.out.shape[1], [&](std::int64_t i) {
    read_channel(weights, static_cast<const std::int32_t*>(call.indices.data)[i],
                 call.out.slice(0, i, 1).data, call.out.dtype);
  });
}

}  // namespace halfbyte::cpu
