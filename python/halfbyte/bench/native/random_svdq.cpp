#include <cmath>

#include "bench/native/random_weights.h"
#include "core/arithmetic.h"
#include "weights/code_values.h"

namespace halfbyte::reference {
namespace {

std::vector<float> uniform(std::int64_t count, float low, float high, std::uint64_t seed) {
  std::vector<float> values(count);
  for (std::int64_t i = 0; i < count; ++i) values[i] = low + (high - low) * random_unit(seed, i);
  return values;
}

}  // namespace

LowRank random_low_rank(std::int64_t outputs, std::int64_t inputs, std::int64_t rank, std::uint64_t seed) {
  if (rank == 0) return {};
  const float down = std::sqrt(3.0F / static_cast<float>(inputs));
  const float up = std::sqrt(0.75F / static_cast<float>(rank));
  return {rank, uniform(rank * inputs, -down, down, random_bits(seed, 0)),
          uniform(outputs * rank, -up, up, random_bits(seed, 1))};
}

SvdqWeights random_svdq_weights(const LinearFormat& format, std::uint64_t seed) {
  const std::int64_t outputs = format.out_features;
  const std::int64_t inputs = format.in_features;
  SvdqWeights weights{
      .residual = random_matrix({outputs, inputs, integer_element(format.bits()), format.group_size},
                                random_bits(seed, 0)),
      .e2m1 = format.weight_type() == CodeType::e2m1,
      .bias = uniform(outputs, -0.5F, 0.5F, random_bits(seed, 1)),
      .shifted = format.shifted,
      .low_rank = random_low_rank(outputs, inputs, format.rank, random_bits(seed, 2)),
      .dtype = format.dtype};
  if (format.weight_type() == CodeType::int8) {
    weights.residual.int8_inputs = Int8Inputs{};
    return weights;
  }
  weights.smooth = uniform(inputs, 0.5F, 2, random_bits(seed, 3));
  for (float& factor : weights.smooth) factor = round_to_dtype(factor, format.dtype);

  // As in files, NVFP4 scales lie high in the range of E4M3, and the channel scales take them down again.
  const float step = 1 / (256 * std::sqrt(static_cast<float>(inputs)));
  for (float& scale : weights.residual.scales) {
    scale = weights.e2m1 ? from_e4m3(to_e4m3(scale / step)) : round_to_dtype(scale, format.dtype);
  }
  if (weights.e2m1) weights.channel_scales = uniform(outputs, step, 2 * step, random_bits(seed, 4));
  return weights;
}

}  // namespace halfbyte::reference
