// Several matrices that read the same input, as one. No weight changes its value.
#pragma once

#include <span>

#include "halfbyte/quantized_matrix.h"
#include "halfbyte/weight.h"

namespace halfbyte::layouts {

/// Whether both have the same inputs, element, group size, input order and rounding of inputs, and either
/// both or neither have offsets. A symmetric matrix joins one with integer zeros. Rows keep their channel
/// scales.
bool can_join(const QuantizedMatrix& first, const QuantizedMatrix& second);

/// The rows of each part in turn. Throws an ArgumentError unless all can be joined.
QuantizedMatrix stack_rows(std::span<const QuantizedMatrix* const> parts);

/// Row 2j is row j of `even`, and row 2j + 1 is row j of `odd`. Both must have as many rows.
QuantizedMatrix interleave_rows(const QuantizedMatrix& even, const QuantizedMatrix& odd);

/// Stacks or interleaves contiguous host matrices of one type and width. To be interleaved, all must have as
/// many rows.
DenseWeight join_dense(std::span<const TensorView> parts, bool interleaved);

}  // namespace halfbyte::layouts
