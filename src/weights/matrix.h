// Checks and rearrangements of the plain description. None changes a weight's value.
#pragma once

#include <cstdint>
#include <span>

#include "halfbyte/quantized_matrix.h"
#include "weights/format.h"

namespace halfbyte::layouts {

/// The largest N, K or group size, in a checkpoint and in a layer.
inline constexpr std::int64_t kMaxSize = std::int64_t{1} << 24;

/// Throws an ArgumentError unless the sizes agree, codes and zeros are in range, scales and offsets are
/// finite, and the input order holds every input once.
void validate(const QuantizedMatrix& matrix);
void validate(const Int8Inputs& inputs);

/// All of that but the checks of the codes.
void validate_tables(const QuantizedMatrix& matrix);

/// The index of the first E4M3 code that is NaN, or -1.
std::int64_t find_nan_code(std::span<const std::uint8_t> codes);

/// Of a matrix with float codes, the index of the first scale with which a weight would not be finite, or -1.
std::int64_t find_unbounded_scale(const QuantizedMatrix& matrix);

/// Throws an ArgumentError unless a format with `int8_inputs` is that of a W8A8 layer.
void check_int8_inputs(const WeightFormat& format);

WeightFormat format_of(const QuantizedMatrix& matrix);

/// The format in groups that a kernel can take: a power of two from `smallest` to `largest`.
///
/// A group is cut into the largest such pieces that divide it, and a single group into pieces of `largest`.
/// A group that is no multiple of `smallest` is first padded to one, through the input order. 2 and 3 bits
/// become 4.
WeightFormat kernel_format(const WeightFormat& format, int smallest, int largest);

/// The matrix in its `kernel_format`. The last group may still be short. A matrix without codes stays so.
QuantizedMatrix to_kernel_format(const QuantizedMatrix& matrix, int smallest, int largest);

/// Whether `to_kernel_format` would return a plain copy.
bool is_kernel_format(const QuantizedMatrix& matrix, int smallest, int largest);

}  // namespace halfbyte::layouts
