// With the moments H = L D L^T and a row's errors e = w - q, the loss is
//
//     e H e^T = sum over k of D[k] * (w[k] + (sum over j > k of e[j] * L[j, k]) - q[k])^2
//
// So going from the last column to the first, q[k] is the grid's nearest value to a target that depends only
// on the errors made so far. That is GPTQ's update in the form known as LDLQ, which needs no inverse of H.
//
// Both the factorization and the rounding go by panels of columns: one GEMM brings in all that the
// finished panels contribute, and only the work inside a panel is sequential.
#include "quantize/gptq.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/arithmetic.h"
#include "core/check.h"

namespace halfbyte::quantize {
namespace {

constexpr std::int64_t kPanel = 128;

/// Turns the rows of a panel, from its diagonal down, into those of the Cholesky factor. The earlier panels
/// have been subtracted. Returns false if a pivot is not positive.
bool factorize_panel(FloatMatrix& matrix, std::int64_t first, std::int64_t width) {
  const auto solve_row = [&](std::int64_t i) {
    float* row = &matrix[i][first];
    for (std::int64_t j = 0; j < std::min(width, i - first); ++j) {
      const float* above = &matrix[first + j][first];
      row[j] = (row[j] - dot(row, above, j)) / above[j];
    }
    return row;
  };
  for (std::int64_t j = 0; j < width; ++j) {
    float* row = solve_row(first + j);
    const float pivot = row[j] - dot(row, row, j);
    if (!(pivot > 0)) return false;
    row[j] = std::sqrt(pivot);
  }
  const std::int64_t end = first + width;
  for_each_row(matrix.rows() - end, width * width / 4, [&](std::int64_t i) { solve_row(end + i); });
  return true;
}

/// Replaces the lower triangle by its Cholesky factor, and may overwrite the upper one.
bool cholesky(FloatMatrix& matrix, const Poll& poll) {
  const std::int64_t size = matrix.rows();
  for (std::int64_t first = 0; first < size; first += kPanel) {
    const std::int64_t width = std::min(kPanel, size - first);
    if (first > 0) {
      const TensorView rows = matrix.view().slice(0, first, size - first);
      FloatMatrix negated(rows.slice(0, 0, width).slice(1, 0, first));
      for (std::int64_t i = 0; i < width; ++i)
        std::ranges::transform(negated[i], negated[i].begin(), std::negate());
      DenseGemm(negated.view(), Device::cpu())
          .add(rows.slice(1, 0, first), rows.slice(1, first, width), poll);
    }
    if (!factorize_panel(matrix, first, width)) return false;
  }
  return true;
}

}  // namespace

Gptq::Gptq(const FloatMatrix& moments, Poll poll) : poll_(std::move(poll)), inputs_(moments.rows()) {
  const std::vector<float> sizes = moments.diagonal();
  std::iota(inputs_.begin(), inputs_.end(), 0);
  std::ranges::stable_sort(inputs_, {}, [&](std::int32_t input) { return sizes[input]; });

  // Damping keeps the method from trusting directions that the sample hardly visits. Inputs that are all 0
  // leave only the damping, which gives plain rounding.
  const double mean = std::accumulate(sizes.begin(), sizes.end(), 0.0) / static_cast<double>(sizes.size());
  for (const double share : {0.01, 0.1, 1.0}) {
    if (factorize(moments, static_cast<float>(std::max(share * mean, 1e-20)))) return;
  }
  fail("moments: expected a positive semidefinite matrix");
}

bool Gptq::factorize(const FloatMatrix& moments, float damping) {
  const std::int64_t size = moments.rows();
  lower_ = FloatMatrix(size, size);
  for_each_row(size, size, [&](std::int64_t i) {
    for (std::int64_t j = 0; j <= i; ++j) lower_[i][j] = moments[inputs_[i]][inputs_[j]];
    lower_[i][i] += damping;
  });
  if (!cholesky(lower_, poll_)) return false;
  pivots_ = lower_.diagonal();
  for_each_row(size, size, [&](std::int64_t i) {
    for (std::int64_t j = 0; j <= i; ++j) lower_[i][j] /= pivots_[j];
  });
  for (float& pivot : pivots_) pivot *= pivot;
  return true;
}

QuantizedMatrix Gptq::quantize(const FloatMatrix& weight, const GridRule& rule, bool act_order) const {
  const std::int64_t size = lower_.rows();
  const std::int64_t rows = weight.rows();
  check_shape("weight", weight.view(), {kAnySize, size});
  QuantizedMatrix matrix = blank_matrix(rows, size, rule);
  const bool reordered = act_order && matrix.groups() > 1;
  if (reordered) matrix.input_order.assign(inputs_.rbegin(), inputs_.rend());

  // The stored column and the group of each position in `inputs_`, and the importance of each stored column.
  std::vector<std::int64_t> columns(size);
  std::vector<std::int64_t> groups(size);
  std::vector<float> importance(size);
  for (std::int64_t k = 0; k < size; ++k) {
    columns[k] = reordered ? size - 1 - k : inputs_[k];
    groups[k] = columns[k] / matrix.group_size;
    importance[columns[k]] = pivots_[k];
  }

  // An entry is the weight until its column is rounded, and then its error.
  FloatMatrix errors(rows, size);
  std::vector<Grid> grids(matrix.scales.size());
  const std::int64_t row_groups = matrix.groups();
  for_each_row(rows, 32 * size, [&](std::int64_t n) {
    std::vector<float> stored(size);
    for (std::int64_t k = 0; k < size; ++k) stored[columns[k]] = errors[n][k] = weight[n][inputs_[k]];
    for (std::int64_t j = 0; j < row_groups; ++j) {
      const Grid grid = choose_grid(group_of(stored, j, matrix), &importance[j * matrix.group_size], rule);
      set_grid(matrix, n, j, grids[n * row_groups + j] = grid);
    }
  });

  for (std::int64_t first = round_up(size, kPanel) - kPanel; first >= 0; first -= kPanel) {
    const std::int64_t width = std::min(kPanel, size - first);
    const std::int64_t end = first + width;
    FloatMatrix targets(errors.view().slice(1, first, width));
    if (end < size) {
      const FloatMatrix feedback = transpose(lower_.view().slice(0, end, size - end).slice(1, first, width));
      DenseGemm(feedback.view(), Device::cpu())
          .add(errors.view().slice(1, end, size - end), targets.view(), poll_);
    }
    for_each_row(rows, 40 * width, [&](std::int64_t n) {
      float* target = targets[n].data();
      for (std::int64_t k = end - 1; k >= first; --k) {
        const Grid& grid = grids[n * row_groups + groups[k]];
        const std::uint8_t code = matrix.codes[n * size + columns[k]] = grid.code(target[k - first]);
        const float error = errors[n][k] -= grid.value(code);
        const float* shares = &lower_[k][first];
#pragma omp simd
        for (std::int64_t j = 0; j < k - first; ++j) target[j] += error * shares[j];
      }
    });
  }
  return matrix;
}

}  // namespace halfbyte::quantize
