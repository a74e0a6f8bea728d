#pragma once

#include <cstdint>

#include "quantize/float_matrix.h"

namespace halfbyte::quantize {

/// [rank, K]: orthonormal rows that span nearly the same space as the leading right singular vectors of
/// `matrix` [N, K]. Projecting on them truncates its SVD. Rows beyond the matrix's own rank are zero.
FloatMatrix leading_directions(const FloatMatrix& matrix, std::int64_t rank);

}  // namespace halfbyte::quantize
