// The evenly spaced values that one group of weights is rounded to, and the search for them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "halfbyte/quantized_matrix.h"

namespace halfbyte::quantize {

/// What the checkpoint is to hold.
struct GridRule {
  int bits = 4;                   ///< 4 or 8.
  std::int64_t group_size = 128;  ///< -1 is one group for all inputs. The last group may be short.
  bool symmetric = false;
  bool nonzero_zeros = false;    ///< Keeps every zero above 0, as GPTQ v1 needs.
  bool bfloat16_scales = false;  ///< Makes the scales exact in bfloat16 as well as in float16.
};

/// The values (code - zero) * scale, for codes from 0 to `top`.
struct Grid {
  float scale = 1;
  float zero = 0;
  float top = 0;

  /// The nearest code, less the zero, to a weight given in steps of the grid.
  float nearest_level(float steps) const {
    // Floats of this size are whole numbers, so the addition rounds. Unlike nearbyint it vectorizes anywhere.
    constexpr float kRounder = 0x1.8p23F;
    const float level = (steps + kRounder) - kRounder;
    const float lowest = -zero;
    const float highest = top - zero;
    const float raised = level > lowest ? level : lowest;
    return raised < highest ? raised : highest;
  }

  std::uint8_t code(float weight) const {
    return static_cast<std::uint8_t>(nearest_level(weight / scale) + zero);
  }
  float value(std::uint8_t code) const { return (static_cast<float>(code) - zero) * scale; }
};

/// The least scale from `scale` up that the rule allows.
float storable_scale(float scale, const GridRule& rule);

/// How many grids are tried for each group.
int candidate_count(const GridRule& rule);

/// Writes that many: for the group's full range and, at 4 bits, for a few clipped ones. Scales are never 0,
/// and are exact in float16 unless they are too large for it.
void candidate_grids(std::span<const float> weights, const GridRule& rule, Grid* grids);

/// The candidate with the least squared error. `importance` is null, or weighs the error of each weight.
Grid choose_grid(std::span<const float> weights, const float* importance, const GridRule& rule);

/// A matrix with room for its codes, scales and zeros. Throws an ArgumentError if the rule is impossible.
QuantizedMatrix blank_matrix(std::int64_t out_features, std::int64_t in_features, const GridRule& rule);

/// One group's part of a row.
inline std::span<const float> group_of(std::span<const float> row, std::int64_t group,
                                       const QuantizedMatrix& matrix) {
  const std::int64_t first = group * matrix.group_size;
  return row.subspan(first, std::min(matrix.group_size, matrix.in_features - first));
}

Grid grid_of(const QuantizedMatrix& matrix, std::int64_t row, std::int64_t group);
void set_grid(QuantizedMatrix& matrix, std::int64_t row, std::int64_t group, const Grid& grid);

/// Sets a group's grid, and the codes that are nearest to its weights.
void round_group(QuantizedMatrix& matrix, std::int64_t row, std::int64_t group, const Grid& grid,
                 std::span<const float> weights);

/// Divides each row by its divisor. The codes stay, and the scales become the nearest that the rule allows.
void divide_rows(QuantizedMatrix& matrix, std::span<const float> divisors, const GridRule& rule);

}  // namespace halfbyte::quantize
