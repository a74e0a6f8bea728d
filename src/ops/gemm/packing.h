// Makes a layer of a matrix whose codes have not been read yet.
#pragma once

#include "ops/gemm/linear.h"
#include "weights/code_reader.h"

namespace halfbyte::ops {

/// As the `pack_linear` of linear.h. With a reader, `layouts::validate_tables` must have passed the matrix.
LinearPtr pack_linear(QuantizedMatrix weight, const layouts::CodeReader& codes, std::span<const float> bias,
                      const LinearOptions& options);

}  // namespace halfbyte::ops
