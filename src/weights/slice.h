// Parts of a matrix, for the ranks of a tensor-parallel layer. No weight changes its value.
#pragma once

#include <cstdint>

#include "halfbyte/quantized_matrix.h"

namespace halfbyte::layouts {

/// A matrix of the same sizes and kind, without values or an input order.
QuantizedMatrix matrix_like(const QuantizedMatrix& matrix);

/// W[first : first + count, :]
QuantizedMatrix slice_outputs(const QuantizedMatrix& matrix, std::int64_t first, std::int64_t count);

/// W[:, first : first + count], whose inputs are numbered from 0.
///
/// The range may hold any number of a group's inputs: under act-order it has some of nearly every group. What
/// is left of the groups is then cut into pieces of one size, and padded through the input order.
QuantizedMatrix slice_inputs(const QuantizedMatrix& matrix, std::int64_t first, std::int64_t count);

}  // namespace halfbyte::layouts
