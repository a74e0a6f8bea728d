// Seeded weights for tests and benchmarks. Their standard deviation is near 1 / sqrt(K).
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "halfbyte/quantized_matrix.h"
#include "ops/gemm/linear.h"
#include "weights/format.h"

namespace halfbyte::reference {

/// The channels that share their scales in a checkpoint that prescribes FP8 inputs.
inline constexpr int kFp8BlockChannels = 128;

/// The standard deviation of evenly drawn E2M1 or E4M3 codes.
constexpr float random_code_deviation(int bits) { return bits == 4 ? 2.9F : 100; }

/// Codes and zeros cover their whole range. Scales are positive; they and the offsets of integer codes are
/// exact in float16. E2M1 codes have the scales of NVFP4 in groups of 16, and else those of MXFP4. An input
/// order is shuffled, with its padding anywhere.
QuantizedMatrix random_matrix(const WeightFormat& format, std::uint64_t seed);

/// The memory of a contiguous [N, K] tensor of `format.dense_dtype()`.
std::vector<std::byte> random_dense_matrix(const WeightFormat& format, std::uint64_t seed);

/// Seeded weights whose standard deviation is near 1 / sqrt(K), with a bias. Codes cover their whole range.
/// 4-bit layers are smoothed, and NVFP4 ones have channel scales. The format's compute type is not read.
SvdqWeights random_svdq_weights(const LinearFormat& format, std::uint64_t seed);

/// A branch about half as large as those weights.
LowRank random_low_rank(std::int64_t outputs, std::int64_t inputs, std::int64_t rank, std::uint64_t seed);

/// A layer of such weights, made on its device.
ops::LinearPtr random_linear(const WeightFormat& format, std::uint64_t seed, const LinearOptions& options);

}  // namespace halfbyte::reference

namespace halfbyte::cuda {
ops::LinearPtr random_weight_only(const WeightFormat& format, std::uint64_t seed,
                                  const LinearOptions& options);
}
