#pragma once

#include <vector>

#include "halfbyte/products.h"

namespace halfbyte::reference {

/// The elements of `quantized_matmul`'s result, in the manner of reference.h. `out` gives the shape, and is
/// read only to `accumulate`.
std::vector<double> quantized_matmul(const TensorView& x, const CodedMatrices& weights, const TensorView& out,
                                     bool accumulate);

}  // namespace halfbyte::reference
