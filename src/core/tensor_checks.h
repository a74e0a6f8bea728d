// The checks that the operators share. None builds a string unless it throws.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string_view>

#include "core/check.h"

namespace halfbyte::ops {

using Shape = std::initializer_list<std::int64_t>;

/// A contiguous tensor.
void check_tensor(std::string_view name, const TensorView& tensor, Shape shape, DType dtype, Device device);

/// A matrix with contiguous rows and any row stride.
void check_matrix(std::string_view name, const TensorView& tensor, Shape shape, DType dtype, Device device);

void check_float(std::string_view name, const TensorView& tensor);

/// A contiguous host tensor of any float type.
void check_host_floats(std::string_view name, const TensorView& tensor, Shape shape);

/// A type that the device computes in: any float on the CPU, 16 bits on a GPU.
void check_activation_dtype(std::string_view name, const TensorView& tensor, Device device);

/// The rows of `output` share no memory with each other or with the matrix `input`.
void check_disjoint(std::string_view name, const TensorView& output, std::string_view input_name,
                    const TensorView& input);

/// int32 [any], all below `limit`. Only on the CPU are the values read: a GPU would have to be waited for.
void check_indices(const TensorView& indices, std::int64_t limit, Device device);

inline bool starts_on_16_bytes(const TensorView& tensor) {
  return reinterpret_cast<std::uintptr_t>(tensor.data) % 16 == 0;
}

void check_workspace(const Workspace& workspace);

/// Returns `rows`, which is not negative.
std::int64_t checked_rows(std::int64_t rows);

}  // namespace halfbyte::ops
