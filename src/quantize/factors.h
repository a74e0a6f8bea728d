// AWQ's factors, chosen for the errors that GPTQ leaves.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "quantize/float_matrix.h"

namespace halfbyte::quantize {

/// Keeps the scales and the activations well inside the range of float16.
inline constexpr float kLargestFactor = 32;

/// Up to `count` evenly spaced rows. All rows share the factors, so these are enough to choose them.
FloatMatrix sample_rows(const FloatMatrix& weight, std::int64_t count);

/// Input i comes from channel `sources[i]` of the layer before, and there is one factor for each such
/// channel. `importance` is that of Gptq, and `group_size` that of a GridRule.
std::vector<float> balance_factors(const FloatMatrix& weight, std::span<const float> importance,
                                   std::span<const std::int32_t> sources, std::int64_t group_size);

}  // namespace halfbyte::quantize
