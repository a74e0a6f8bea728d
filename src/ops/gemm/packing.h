// Makes a layer of a matrix as a checkpoint gives it.
#pragma once

#include "halfbyte/weight.h"
#include "ops/gemm/linear.h"
#include "weights/code_reader.h"

namespace halfbyte::ops {

/// `pack_dense_linear` or `pack_linear`, whichever takes the weight.
LinearPtr pack_weight(const Weight& weight, std::span<const float> bias, DType gpu_dtype,
                      const LinearOptions& options);

/// As the `pack_linear` of linear.h. With a reader, `layouts::validate_tables` must have passed the matrix.
LinearPtr pack_linear(QuantizedMatrix weight, const layouts::CodeReader& codes, std::span<const float> bias,
                      const LinearOptions& options);

}  // namespace halfbyte::ops
