#include "ops/gemm/cpu/w4a4_w8a8/weights.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <span>

#include "core/runtime.h"
#include "device/cpu/threads.h"
#include "weights/code_values.h"

namespace halfbyte::cpu {
namespace {

constexpr int kChannels = ResidualPanels::kChannels;

/// Where entry `index` of a channel lies among [panels, count, 32].
std::int64_t lane_index(std::int64_t channel, std::int64_t index, std::int64_t count) {
  return (channel / kChannels * count + index) * kChannels + channel % kChannels;
}

std::uint32_t* words_of(const ResidualPanels& panels, std::int64_t channel) {
  return reinterpret_cast<std::uint32_t*>(panels.codes_at(channel / kChannels, 0)) + channel % kChannels;
}

/// `codes` has a byte for each padded column.
void pack_channel(const ResidualPanels& panels, std::int64_t channel, const std::uint8_t* codes) {
  std::uint32_t* word = words_of(panels, channel);
  const bool nibbles = bits_of(panels.type) == 4;
  for (std::int64_t k = 0; k < panels.columns; k += nibbles ? 8 : 4, word += kChannels) {
    std::uint32_t high = 0;
    if (nibbles) std::memcpy(&high, codes + k + 4, 4);
    std::memcpy(word, codes + k, 4);
    *word |= high << 4;
  }
}

void unpack_channel(const ResidualPanels& panels, std::int64_t channel, std::span<std::uint8_t> codes) {
  const std::uint32_t* words = words_of(panels, channel);
  const bool nibbles = bits_of(panels.type) == 4;
  for (std::size_t k = 0; k < codes.size(); ++k) {
    codes[k] = nibbles ? (words[k / 8 * kChannels] >> (k % 4 * 8 + (k & 4))) & 15
                       : words[k / 4 * kChannels] >> (k % 4 * 8);
  }
}

/// Everything of one channel but its codes.
void describe_channel(ResidualPanels& panels, const SvdqWeights& weights, std::int64_t n) {
  const QuantizedMatrix& matrix = weights.residual;
  float largest = 0;
  for (std::int64_t g = 0, groups = matrix.groups(); g < groups; ++g) {
    const float scale = matrix.scales[n * groups + g];
    store_float(panels.scales.get(), panels.scale_dtype, lane_index(n, g, panels.groups), scale);
    largest = std::max(largest, std::abs(scale));
  }
  if (!weights.bias.empty()) panels.bias[n] = weights.bias[n];
  panels.factors[n] = weights.channel_scales.empty() ? 1 : weights.channel_scales[n];
  if (!panels.fp8_factors.empty()) {
    const float factor = ScaledFormat::kFp8LargestScale / largest;
    panels.fp8_factors[n] = std::isfinite(factor) ? factor : 0;
    panels.factors[n] *= largest / ScaledFormat::kFp8LargestScale;
  }
  if (matrix.int8_inputs) {
    const std::uint8_t* codes = &matrix.codes[n * matrix.in_features];
    const auto sum = std::accumulate(codes, codes + matrix.in_features, -128 * matrix.in_features);
    panels.zero_sums[n] = static_cast<std::int32_t>(matrix.int8_inputs->zero * sum);
    panels.factors[n] *= matrix.scales[n];
  }
}

}  // namespace

ResidualPanels::ResidualPanels(const ScaledFormat& format)
    : type(format.weights),
      panels(ceil_div(format.out_features, kChannels)),
      columns(round_up(format.in_features, kColumnMultiple)),
      groups(groups_of(type, columns)),
      scale_dtype(type == CodeType::int8 ? DType::float32 : format.dtype),
      factors(panels * kChannels),
      bias(factors.size()),
      fp8_factors(format.route == Activations::fp8 ? factors.size() : 0),
      zero_sums(type == CodeType::int8 ? factors.size() : 0) {}

ResidualPanels::ResidualPanels(const SvdqWeights& weights, const ScaledFormat& format)
    : ResidualPanels(format) {
  const QuantizedMatrix& matrix = weights.residual;
  description = {{matrix.out_features, matrix.in_features, matrix.bits, matrix.group_size},
                 weights.e2m1,
                 weights.channel_scales,
                 weights.smooth,
                 weights.bias,
                 weights.shifted,
                 {},
                 weights.dtype};
  description.residual.int8_inputs = matrix.int8_inputs;
  const auto exact = [this](float scale) { return round_to_dtype(scale, scale_dtype) == scale; };
  if (!std::ranges::all_of(matrix.scales, exact)) scale_dtype = DType::float32;

  Runtime& runtime = Runtime::of(Device::cpu());
  const std::int64_t channels = panels * kChannels;
  codes = runtime.allocate(channels * columns * bits_of(type) / 8);
  scales = runtime.allocate(channels * groups * size_of(scale_dtype));
  std::memset(scales.get(), 0, channels * groups * size_of(scale_dtype));
  const std::uint8_t zero = type == CodeType::e2m1 ? 0 : 1 << (bits_of(type) - 1);
  parallel_for(panels, columns * kChannels, [&](std::int64_t begin, std::int64_t end) {
    std::vector<std::uint8_t> row;
    for (std::int64_t n = begin * kChannels; n < end * kChannels; ++n) {
      row.assign(columns, zero);
      if (n < matrix.out_features) {
        std::copy_n(&matrix.codes[n * matrix.in_features], matrix.in_features, row.begin());
        describe_channel(*this, weights, n);
      }
      pack_channel(*this, n, row.data());
    }
  });
}

SvdqWeights ResidualPanels::unpack() const {
  SvdqWeights weights = description;
  QuantizedMatrix& matrix = weights.residual;
  const std::int64_t count = matrix.groups();
  matrix.codes.resize(matrix.out_features * matrix.in_features);
  matrix.scales.resize(matrix.out_features * count);
  parallel_for(matrix.out_features, 2 * columns, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t n = begin; n < end; ++n) {
      unpack_channel(*this, n, std::span(matrix.codes).subspan(n * matrix.in_features, matrix.in_features));
      for (std::int64_t g = 0; g < count; ++g) {
        matrix.scales[n * count + g] = load_float(scales.get(), scale_dtype, lane_index(n, g, groups));
      }
    }
  });
  return weights;
}

std::size_t ResidualPanels::bytes() const {
  const std::size_t words = factors.size() + bias.size() + fp8_factors.size() + zero_sums.size() +
                            description.channel_scales.size() + description.smooth.size() +
                            description.bias.size();
  return panels * kChannels * (columns * bits_of(type) / 8 + groups * size_of(scale_dtype)) + 4 * words;
}

LowRankPanels::LowRankPanels(const LowRank& low_rank, const ScaledFormat& format)
    : padded_rank(round_up(low_rank.rank, LowRank::kRanksPerScale)),
      down(low_rank.down.size()),
      up(round_up(format.out_features, kChannels) * padded_rank) {
  std::ranges::transform(low_rank.down, down.begin(),
                         [&](float value) { return to_16_bits(value, format.dtype); });
  for (std::int64_t i = 0; i < std::ssize(low_rank.up); ++i) {
    up[lane_index(i / low_rank.rank, i % low_rank.rank, padded_rank)] =
        to_16_bits(low_rank.up[i], format.dtype);
  }
}

LowRank LowRankPanels::unpack(const ScaledFormat& format) const {
  LowRank plain{format.rank, to_floats({down.data(), format.dtype, {std::ssize(down)}}),
                std::vector<float>(format.out_features * format.rank)};
  for (std::int64_t i = 0; i < std::ssize(plain.up); ++i) {
    plain.up[i] = from_16_bits(up[lane_index(i / format.rank, i % format.rank, padded_rank)], format.dtype);
  }
  return plain;
}

ActivationQuantizer ScaledPanels::quantizer() const {
  const SvdqWeights& plain = residual->description;
  ActivationQuantizer result = layer_quantizer(format, plain.residual.int8_inputs);
  if (!plain.smooth.empty()) result.smooth = {plain.smooth.data(), DType::float32, {format.in_features}};
  if (format.rank > 0) result.down = {low_rank.down.data(), format.dtype, {format.rank, format.in_features}};
  return result;
}

}  // namespace halfbyte::cpu
