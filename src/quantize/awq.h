// AWQ: multiplies the weights of large inputs by factors above 1, so that they are rounded more finely. The
// layer before divides those inputs by the same factors.
//
// `moments` are always both triangles of the finite `Moments::inputs`, from before the inputs are divided.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "quantize/float_matrix.h"
#include "quantize/grid.h"

namespace halfbyte::quantize {

/// The factors, of a family of powers of the inputs' and the columns' sizes, with which rounding changes the
/// outputs least. The family includes all ones.
///
/// Input i comes from channel `sources[i]` of the layer before, and there
/// is one factor for each such channel.
std::vector<float> search_factors(const FloatMatrix& weight, const FloatMatrix& moments,
                                  std::span<const std::int32_t> sources, const GridRule& rule, Device device,
                                  const Poll& poll = {});

/// Rounds the weights with column i multiplied by `factors[i]`. Each group takes the grid with which its part
/// of the output changes least.
QuantizedMatrix round_with_factors(const FloatMatrix& weight, const FloatMatrix& moments,
                                   std::span<const float> factors, const GridRule& rule,
                                   const Poll& poll = {});

}  // namespace halfbyte::quantize
