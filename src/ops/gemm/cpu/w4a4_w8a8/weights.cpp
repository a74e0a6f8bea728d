#include "ops/gemm/cpu/w4a4_w8a8/weights.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "device/cpu/threads.h"
#include "weights/code_values.h"

namespace halfbyte::cpu {
namespace {

/// Where entry `index` of a channel lies among [panels, count, 32].
std::int64_t lane_index(std::int64_t channel, std::int64_t index, std::int64_t count) {
  return (channel / kPanelChannels * count + index) * kPanelChannels + channel % kPanelChannels;
}

WeightFormat padded_format(const WeightFormat& source) {
  WeightFormat format = source;
  format.in_features = round_up(format.in_features, ResidualPanels::kColumnMultiple);
  if (format.int8_inputs) format.group_size = format.in_features;
  return format;
}

/// With further columns that stand for 0.
QuantizedMatrix padded_matrix(const QuantizedMatrix& matrix, const WeightFormat& format) {
  QuantizedMatrix padded{format.out_features, format.in_features, matrix.bits, format.group_size};
  padded.codes.assign(padded.out_features * padded.in_features,
                      format.element == Element::e2m1 ? 0 : 1 << (matrix.bits - 1));
  padded.scales.resize(padded.out_features * padded.groups());
  for (std::int64_t n = 0; n < matrix.out_features; ++n) {
    std::copy_n(&matrix.codes[n * matrix.in_features], matrix.in_features,
                &padded.codes[n * padded.in_features]);
    std::copy_n(&matrix.scales[n * matrix.groups()], matrix.groups(), &padded.scales[n * padded.groups()]);
  }
  return padded;
}

/// Everything of one channel but its codes and scales.
void describe_channel(ResidualPanels& panels, const SvdqWeights& weights, std::int64_t n) {
  const QuantizedMatrix& matrix = weights.residual;
  float largest = 0;
  for (const float scale : std::span(matrix.scales).subspan(n * matrix.groups(), matrix.groups()))
    largest = std::max(largest, std::abs(scale));
  if (!weights.bias.empty()) panels.bias[n] = weights.bias[n];
  panels.factors[n] = weights.channel_scales.empty() ? 1 : weights.channel_scales[n];
  if (!panels.fp8_factors.empty()) {
    const float factor = LinearFormat::kFp8LargestScale / largest;
    panels.fp8_factors[n] = std::isfinite(factor) ? factor : 0;
    panels.factors[n] *= largest / LinearFormat::kFp8LargestScale;
  }
  if (matrix.int8_inputs) {
    const std::uint8_t* codes = &matrix.codes[n * matrix.in_features];
    const auto sum = std::accumulate(codes, codes + matrix.in_features, -128 * matrix.in_features);
    panels.zero_sums[n] = static_cast<std::int32_t>(matrix.int8_inputs->zero * sum);
    panels.factors[n] *= matrix.scales[n];
  }
}

}  // namespace

ResidualPanels::ResidualPanels(const LinearFormat& format)
    : type(format.weight_type()),
      columns(padded_format(format).in_features),
      packed{{padded_format(format), DType::float16, kLargestGroup}},
      factors(packed.layout.panels * kPanelChannels),
      bias(factors.size()),
      fp8_factors(format.compute == Activations::fp8 ? factors.size() : 0),
      zero_sums(type == CodeType::int8 ? factors.size() : 0) {}

ResidualPanels::ResidualPanels(const SvdqWeights& weights, const LinearFormat& format,
                               const LinearOptions& options)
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
  const WeightFormat stored = padded_format(format);
  const QuantizedMatrix padded =
      columns > matrix.in_features ? padded_matrix(matrix, stored) : QuantizedMatrix{};
  const ops::HostMatrix source{columns > matrix.in_features ? &padded : &matrix};
  packed = pack_panels({&source, 1}, stored, options, kLargestGroup).front();
  for_each_row(matrix.out_features, columns, [&](std::int64_t n) { describe_channel(*this, weights, n); });
}

SvdqWeights ResidualPanels::unpack() const {
  SvdqWeights weights = description;
  unpack_codes(packed, weights.residual);
  return weights;
}

std::size_t ResidualPanels::bytes() const {
  const std::size_t words = factors.size() + bias.size() + fp8_factors.size() + zero_sums.size() +
                            description.channel_scales.size() + description.smooth.size() +
                            description.bias.size();
  return packed.layout.bytes() + 4 * words;
}

LowRankPanels::LowRankPanels(const LowRank& low_rank, const LinearFormat& format)
    : padded_rank(round_up(low_rank.rank, LowRank::kRanksPerScale)),
      down(low_rank.down.size()),
      up(round_up(format.out_features, kPanelChannels) * padded_rank) {
  std::ranges::transform(low_rank.down, down.begin(),
                         [&](float value) { return to_16_bits(value, format.dtype); });
  for (std::int64_t i = 0; i < std::ssize(low_rank.up); ++i) {
    up[lane_index(i / low_rank.rank, i % low_rank.rank, padded_rank)] =
        to_16_bits(low_rank.up[i], format.dtype);
  }
}

LowRank LowRankPanels::unpack(const LinearFormat& format) const {
  LowRank plain{format.rank, to_floats({down.data(), format.dtype, {std::ssize(down)}}),
                std::vector<float>(format.out_features * format.rank)};
  for (std::int64_t i = 0; i < std::ssize(plain.up); ++i) {
    plain.up[i] = from_16_bits(up[lane_index(i / format.rank, i % format.rank, padded_rank)], format.dtype);
  }
  return plain;
}

ActivationQuantizer SvdqPanels::quantizer() const {
  const SvdqWeights& plain = residual->description;
  ActivationQuantizer result = layer_quantizer(format, plain.residual.int8_inputs);
  if (!plain.smooth.empty()) result.smooth = {plain.smooth.data(), DType::float32, {format.in_features}};
  if (format.rank > 0) result.down = {low_rank.down.data(), format.dtype, {format.rank, format.in_features}};
  return result;
}

}  // namespace halfbyte::cpu
