// Subspace iteration from seeded directions. Where singular values lie close it finds single vectors slowly,
// but there it matters little which are taken.
#include "quantize/svd.h"

#include <algorithm>
#include <cmath>

#include "core/arithmetic.h"

namespace halfbyte::quantize {
namespace {

constexpr int kMostRounds = 24;

/// A round that takes less than this share from the squared residual is the last.
constexpr double kLeastGain = 5e-4;

double squared_norm(std::span<const float> values) {
  double sum = 0;
  for (const double value : values) sum += value * value;
  return sum;
}

double squared_norm(const FloatMatrix& matrix) {
  double sum = 0;
  for (std::int64_t i = 0; i < matrix.rows(); ++i) sum += squared_norm(matrix[i]);
  return sum;
}

/// Gram and Schmidt, twice over. A row of which only rounding errors are left becomes zero.
void orthonormalize(FloatMatrix& rows) {
  for (std::int64_t i = 0; i < rows.rows(); ++i) {
    const std::span<float> row = rows[i];
    const double before = squared_norm(row);
    for (std::int64_t step = 0; step < 2 * i; ++step) {
      const std::span<const float> earlier = rows[step % i];
      const float overlap = dot(row.data(), earlier.data(), rows.columns());
      for (std::size_t k = 0; k < row.size(); ++k) row[k] -= overlap * earlier[k];
    }
    const double after = squared_norm(row);
    const double factor = after > 1e-11 * before ? 1 / std::sqrt(after) : 0;
    for (float& value : row) value = static_cast<float>(value * factor);
  }
}

}  // namespace

FloatMatrix leading_directions(const FloatMatrix& matrix, std::int64_t rank) {
  FloatMatrix right(rank, matrix.columns());
  if (rank == 0) return right;
  FloatMatrix left(rank, matrix.rows());
  for (std::int64_t r = 0; r < rank; ++r) {
    for (std::int64_t k = 0; k < matrix.columns(); ++k) right[r][k] = random_unit(r, k) - 0.5F;
  }
  const DenseGemm forth(matrix.view(), Device::cpu());
  const DenseGemm back(transpose(matrix.view()).view(), Device::cpu());
  const double total = squared_norm(matrix);
  double captured = 0;
  for (int round = 0; round < kMostRounds; ++round) {
    forth.run(right.view(), left.view());
    orthonormalize(left);
    back.run(left.view(), right.view());
    const double gain = squared_norm(right) - captured;
    captured += gain;
    orthonormalize(right);
    if (round > 1 && gain <= kLeastGain * (total - captured)) break;
  }
  return right;
}

}  // namespace halfbyte::quantize
