#include "ops/gemm/cuda/w4a4_w8a8/pack.h"

#include <cmath>
#include <numeric>
#include <span>

#include "core/floats.h"

namespace halfbyte::cuda::act_quant {
namespace {

constexpr int kLargestScaleExponent = 6;

/// Turns the plain matrix's code into the stored one, and back.
constexpr std::uint8_t flipped(CodeType type, std::uint8_t code) {
  return type == CodeType::e2m1 ? code : code ^ 1 << (bits_of(type) - 1);
}

void pack_codes(std::span<const std::uint8_t> codes, CodeType type, std::uint8_t* row) {
  const int per_byte = 8 / bits_of(type);
  for (std::size_t k = 0; k < codes.size(); ++k) {
    row[k >> (per_byte - 1)] |= flipped(type, codes[k]) << (k & (per_byte - 1)) * 4;
  }
}

/// Returns what the products of the stored codes and scales are multiplied by.
float pack_scales(std::span<const float> scales, int channel, const LinearFormat& format,
                  PackedResidual& packed, bool& exact) {
  float largest = 0;
  for (const float scale : scales) largest = std::max(largest, std::abs(scale));
  if (largest == 0) return 0;
  const int exponent = packed.exponents[channel] = kLargestScaleExponent - std::ilogb(largest);
  const std::size_t pitch = WeightLayout::of(format).channels();
  for (std::size_t group = 0; group < scales.size(); ++group) {
    const std::uint16_t bits = to_float16(std::ldexp(scales[group], exponent));
    packed.scales[group * pitch + channel] = bits;
    exact &= std::ldexp(from_float16(bits), -exponent) == scales[group];
  }
  if (format.compute != Activations::fp8) return std::ldexp(1.0F, -exponent);
  packed.factors[channel] = LinearFormat::kFp8LargestScale / std::ldexp(largest, exponent);
  return largest / LinearFormat::kFp8LargestScale;
}

}  // namespace

PackedResidual pack_residual(const SvdqWeights& weights, const LinearFormat& format) {
  const WeightLayout layout = WeightLayout::of(format);
  const QuantizedMatrix& matrix = weights.residual;
  const std::size_t channels = layout.channels();
  PackedResidual packed{.codes = std::vector<std::uint8_t>(std::int64_t{layout.rows} * layout.row_bytes()),
                        .scales = std::vector<std::uint16_t>(layout.groups() * channels),
                        .exponents = std::vector<int>(format.out_features),
                        .factors = std::vector<float>(layout.groups() > 0 ? channels : 0, 1),
                        .affine = std::vector<ChannelAffine>(channels)};
  const int zero = matrix.int8_inputs ? matrix.int8_inputs->zero : 0;
  if (zero != 0) packed.zero_terms.resize(channels);
  bool exact = true;
#pragma omp parallel for reduction(&& : exact)
  for (int channel = 0; channel < format.out_features; ++channel) {
    const auto codes = std::span(matrix.codes).subspan(channel * format.in_features, format.in_features);
    const auto scales = std::span(matrix.scales).subspan(channel * matrix.groups(), matrix.groups());
    pack_codes(codes, layout.type, &packed.codes[std::int64_t{stored_row(channel)} * layout.row_bytes()]);
    float scale = layout.groups() > 0 ? pack_scales(scales, channel, format, packed, exact) : scales[0];
    if (!weights.channel_scales.empty()) scale *= weights.channel_scales[channel];
    packed.affine[channel] = {scale, weights.bias.empty() ? 0 : weights.bias[channel]};
    if (zero != 0) {
      packed.zero_terms[channel] =
          zero * std::accumulate(codes.begin(), codes.end(), -128 * static_cast<int>(codes.size()));
    }
  }
  packed.exact_scales = exact;
  return packed;
}

void unpack_residual(const PackedResidual& packed, const LinearFormat& format, QuantizedMatrix& matrix) {
  const WeightLayout layout = WeightLayout::of(format);
  const int bits = bits_of(layout.type);
  const std::int64_t groups = matrix.scales.empty() ? matrix.groups() : 0;
  if (groups > 0) matrix.scales.resize(format.out_features * groups);
  matrix.codes.resize(format.out_features * format.in_features);
#pragma omp parallel for
  for (int channel = 0; channel < format.out_features; ++channel) {
    const std::uint8_t* row = &packed.codes[std::int64_t{stored_row(channel)} * layout.row_bytes()];
    for (std::int64_t k = 0; k < format.in_features; ++k) {
      matrix.codes[channel * format.in_features + k] =
          flipped(layout.type, row[k * bits / 8] >> k * bits % 8 & ((1 << bits) - 1));
    }
    for (std::int64_t group = 0; group < groups; ++group) {
      matrix.scales[channel * groups + group] = std::ldexp(
          from_float16(packed.scales[group * layout.channels() + channel]), -packed.exponents[channel]);
    }
  }
}

namespace {

/// Calls `down` and `up` with each element's index in the plain matrix and in the packed one.
template <class Down, class Up>
void for_each_element(const LinearFormat& format, Down down, Up up) {
  const std::int64_t columns = WeightLayout::of(format).columns;
  const std::int64_t ranks = padded_rank(format.rank);
  for (std::int64_t r = 0; r < format.rank; ++r) {
    for (std::int64_t k = 0; k < format.in_features; ++k) down(r * format.in_features + k, r * columns + k);
  }
  for (int channel = 0; channel < format.out_features; ++channel) {
    for (std::int64_t r = 0; r < format.rank; ++r)
      up(channel * format.rank + r, stored_row(channel) * ranks + r);
  }
}

}  // namespace

PackedLowRank pack_low_rank(const LowRank& low_rank, const LinearFormat& format) {
  const WeightLayout layout = WeightLayout::of(format);
  PackedLowRank packed{std::vector<std::uint16_t>(format.rank * layout.columns),
                       std::vector<std::uint16_t>(std::int64_t{layout.rows} * padded_rank(format.rank))};
  for_each_element(
      format,
      [&](auto plain, auto stored) { packed.down[stored] = to_16_bits(low_rank.down[plain], format.dtype); },
      [&](auto plain, auto stored) { packed.up[stored] = to_16_bits(low_rank.up[plain], format.dtype); });
  return packed;
}

LowRank unpack_low_rank(const PackedLowRank& packed, const LinearFormat& format) {
  LowRank low_rank{format.rank, std::vector<float>(format.rank * format.in_features),
                   std::vector<float>(format.out_features * format.rank)};
  for_each_element(
      format,
      [&](auto plain, auto stored) {
        low_rank.down[plain] = from_16_bits(packed.down[stored], format.dtype);
      },
      [&](auto plain, auto stored) { low_rank.up[plain] = from_16_bits(packed.up[stored], format.dtype); });
  return low_rank;
}

}  // namespace halfbyte::cuda::act_quant
