// Matrices on either device, and the kernels of kernels.h on them.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "quantize/float_matrix.h"
#include "quantize/kernels.h"

namespace halfbyte::quantize {

// Each does nothing if its result has no elements.
void copy(const MatrixCopyCall& call);
void add_product(const MatrixProductCall& call);
void substitute(const SubstitutionCall& call);

/// A float32 matrix.
DeviceArray zeros(std::int64_t rows, std::int64_t columns, Device device);

/// The result of `call`, whose `to` is left out, as a new matrix.
DeviceArray copied(MatrixCopyCall call, DType dtype = DType::float32);

/// A copy of a contiguous host tensor of one or two axes.
DeviceArray to_device(const TensorView& tensor, Device device);

/// No tensor if there are no values.
DeviceArray to_device(std::span<const float> values, Device device);
DeviceArray to_device(std::span<const std::int32_t> values, Device device);

/// Of `copied(call)`.
FloatMatrix to_host(const MatrixCopyCall& call);

/// The sum of the squares of each row.
std::vector<float> row_squares(const TensorView& x);

std::vector<float> diagonal(const TensorView& matrix);

}  // namespace halfbyte::quantize
