// Seeded weights for tests and benchmarks. Their standard deviation is near 1 / sqrt(K).
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "halfbyte/quantized_matrix.h"
#include "weights/format.h"

namespace halfbyte::reference {

/// Codes and zeros cover their whole range. Scales are positive; they and the offsets are exact in float16.
/// An input order is shuffled, with its padding anywhere.
QuantizedMatrix random_matrix(const WeightFormat& format, std::uint64_t seed);

/// The memory of a contiguous [N, K] tensor of `format.dense_dtype`.
std::vector<std::byte> random_dense_matrix(const WeightFormat& format, std::uint64_t seed);

}  // namespace halfbyte::reference
