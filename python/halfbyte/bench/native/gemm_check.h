// Holds a large GEMM against the reference in a few milliseconds, by looking at a sample of it.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "halfbyte/linear.h"
#include "halfbyte/quantized_matrix.h"
#include "halfbyte/tensor.h"

namespace halfbyte::bench {

/// A bell-shaped number of variance 1: the centred sum of four uniform ones.
float random_bell(std::uint64_t seed, std::uint64_t index);

/// The relative L2 error of `sample`. It is infinite if a value of `all` is not finite.
double relative_error(std::span<const float> sample, std::span<const double> expected,
                      std::span<const float> all);

/// Up to `count` (at least 2) rising indices below `size`: the first, the last, and one at a random place in
/// each equal stretch between them, so that they do not share a position within a kernel's tiles.
std::vector<std::int64_t> sample_indices(std::int64_t size, std::int64_t count);

/// Some rows of a contiguous float matrix on any device.
std::vector<float> fetch_rows(const TensorView& matrix, const std::vector<std::int64_t>& rows);

/// The exact weights of some output channels of a matrix.
struct ChannelSample {
  explicit ChannelSample(const QuantizedMatrix& matrix);

  std::vector<std::int64_t> channels;
  std::vector<float> weights;  ///< [channels, K]
};

/// What x * W^T must be, at some of its rows and channels.
class GemmCheck {
 public:
  /// `x` is a contiguous float tensor [M, K] on any device. For an FP8 kernel, give the weights' bits.
  GemmCheck(const ChannelSample& sample, const TensorView& x, int fp8_weight_bits = 0);

  /// The relative L2 error of the sample of `y`, which is contiguous and on any device. It is infinite if a
  /// sampled row holds a value that is not finite, in any channel.
  double error(const TensorView& y) const;

 private:
  std::vector<std::int64_t> rows_;
  std::vector<std::int64_t> channels_;
  std::vector<double> expected_;  ///< [rows, channels]
};

/// The largest `GemmCheck::error` of a right answer.
double tolerance(DType dtype, const LinearOptions& options);

}  // namespace halfbyte::bench
