// What the packings share: checks of stored tensors, and the tables that have a value for each group.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>
#include <string_view>
#include <vector>

#include "halfbyte/quantized_matrix.h"
#include "halfbyte/tensor.h"

namespace halfbyte::layouts {

using DTypes = std::initializer_list<DType>;
using Shape = std::initializer_list<std::int64_t>;

inline constexpr DTypes kFloatTypes = {DType::float16, DType::bfloat16, DType::float32};

/// Throws a CheckpointError unless the tensor is there, with one of these types and this shape.
void check_form(std::string_view name, const TensorView& tensor, DTypes dtypes, Shape shape);

/// Throws an ArgumentError unless the tensor is contiguous and on the host.
void check_readable(std::string_view name, const TensorView& tensor);

/// Both checks.
void check_stored(std::string_view name, const TensorView& tensor, DTypes dtypes, Shape shape);

/// Throws an UnsupportedError unless a QuantizedMatrix can have this width.
void check_bits(int bits);

/// A matrix with these sizes, once checked, and no values. A group size of -1, or above K, becomes K.
QuantizedMatrix empty_matrix(std::int64_t out_features, std::int64_t in_features, int bits,
                             std::int64_t group_size);

/// Makes room for the codes of `rows` rows, in huge pages if there are any: faulting in small ones would take
/// longer than unpacking does.
void reserve_codes(QuantizedMatrix& matrix, std::int64_t rows);

/// The values of an int32 or int64 vector, once checked.
std::vector<std::int64_t> read_integers(std::string_view name, const TensorView& tensor, std::int64_t count);

/// A view of the same matrix with its axes swapped.
TensorView transposed(TensorView matrix);

/// The first [N, groups()] values of a float matrix with any strides. They must be finite.
std::vector<float> read_table(std::string_view name, const TensorView& table, const QuantizedMatrix& matrix);

/// Zeros [groups(), N] as [N, groups()].
std::vector<std::uint8_t> zeros_by_output(std::span<const std::uint8_t> by_group,
                                          const QuantizedMatrix& matrix);

bool all_equal(std::span<const std::uint8_t> values, int value);

/// Drops zeros that are all 2^(bits-1): the symmetric form says the same and runs faster.
void drop_symmetric_zeros(QuantizedMatrix& matrix);

/// Gives the matrix the input order that brings each group's inputs together; none if they already are.
///
/// A group with too few inputs is padded, one with too many is split, and an empty one is removed, with the
/// scales and zeros following. So whatever `group_of_input` holds, the matrix at most doubles.
void sort_by_group(std::string_view name, std::span<const std::int64_t> group_of_input,
                   QuantizedMatrix& matrix);

}  // namespace halfbyte::layouts
