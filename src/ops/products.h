#pragma once

#include "core/product_call.h"

namespace halfbyte::ops {

/// Checks the arguments of `quantized_matmul`, and describes them for a kernel.
ProductCall checked_product(const TensorView& x, const CodedMatrices& weights, const TensorView& out,
                            bool accumulate);

}  // namespace halfbyte::ops
