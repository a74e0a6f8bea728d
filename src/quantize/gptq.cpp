// With the moments H = U^T U and a row's errors e = q - w, the loss is
//
//     e H e^T = sum over k of (U[k, k] * e[k] + sum over j > k of U[k, j] * e[j])^2
//
// So going from the last input to the first, q[k] is the grid's nearest value to a target that depends only
// on the errors made so far. That is GPTQ's update in the form known as LDLQ, which needs no inverse of H: it
// is the back substitution of U e = 0, with a rounding in each step.
//
// On the device the weights are transposed, with a row for each input. All goes by panels of rows: only the
// work inside a panel is sequential, and one product takes its result to the rows that remain.
#include "quantize/gptq.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/arithmetic.h"
#include "core/check.h"
#include "weights/stored.h"

namespace halfbyte::quantize {
namespace {

using layouts::transposed;

constexpr std::int64_t kPanel = SubstitutionCall::kMaxRows;

/// Replaces the upper triangle of a small matrix by its Cholesky factor. Returns false if there is none.
bool cholesky(FloatMatrix& matrix, float damping) {
  const std::int64_t size = matrix.rows();
  for (std::int64_t k = 0; k < size; ++k) {
    const std::span<float> row = matrix[k];
    row[k] += damping;
    if (!(row[k] > 0)) return false;
    const float root = std::sqrt(row[k]);
    for (std::int64_t j = k; j < size; ++j) row[j] /= root;
    for (std::int64_t i = k + 1; i < size; ++i) {
      const std::span<float> below = matrix[i];
      const float share = row[i];
      for (std::int64_t j = i; j < size; ++j) below[j] -= share * row[j];
    }
  }
  return true;
}

/// How much of each row of a fit will hold on other text, from the squares of the sum and of the difference
/// of the two halves' fits. Neighbouring rows are judged together.
std::vector<float> trust(std::span<const float> sums, std::span<const float> differences) {
  std::vector<float> shares(sums.size());
  for (std::int64_t first = 0; first < std::ssize(sums); first += kPanel) {
    const std::int64_t end = std::min(first + kPanel, std::ssize(sums));
    const double total = std::accumulate(sums.begin() + first, sums.begin() + end, 0.0);
    const double chance = std::accumulate(differences.begin() + first, differences.begin() + end, 0.0);
    std::fill(shares.begin() + first, shares.begin() + end, total > chance ? 1 - chance / total : 0);
  }
  return shares;
}

}  // namespace

Gptq::Gptq(const TensorView& moments, double damping, Poll poll)
    : poll_(std::move(poll)), device_(moments.device), inputs_(moments.shape[0]) {
  const std::vector<float> sizes = diagonal(moments);
  std::iota(inputs_.begin(), inputs_.end(), 0);
  std::ranges::stable_sort(inputs_, {}, [&](std::int32_t input) { return sizes[input]; });
  std::vector<std::int32_t> places(inputs_.size());
  for (std::int32_t k = 0; k < std::ssize(inputs_); ++k) places[inputs_[k]] = k;
  order_ = to_device(inputs_, device_);
  places_ = to_device(places, device_);

  // Damping keeps the method from trusting directions that the sample hardly visits. Inputs that are all 0
  // leave only the damping, which gives plain rounding.
  const double mean = std::accumulate(sizes.begin(), sizes.end(), 0.0) / static_cast<double>(sizes.size());
  for (const double share : {damping, 10 * damping, 100 * damping}) {
    if (factorize(moments, static_cast<float>(std::max(share * mean, 1e-20)))) return;
  }
  fail("moments: expected a positive semidefinite matrix");
}

bool Gptq::factorize(const TensorView& moments, float damping) {
  const std::int64_t size = moments.shape[0];
  factor_ = {};
  factor_ = copied({.from = moments, .rows = order_.view, .columns = order_.view, .mirrored = true});
  const DeviceArray staging({kPanel * kPanel}, DType::float32, device_);
  for (std::int64_t first = 0; first < size; first += kPanel) {
    const std::int64_t width = std::min(kPanel, size - first);
    const std::int64_t end = first + width;
    const TensorView rows = factor_.view.slice(0, first, width);
    const TensorView corner = rows.slice(1, first, width);

    // The panel's square is too small and too sequential for a GPU.
    const TensorView staged(staging.view.data, DType::float32, {width, width}, device_);
    const std::size_t bytes = width * width * sizeof(float);
    FloatMatrix square(width, width);
    copy({.from = corner, .to = staged});
    Runtime::of(device_).copy_now(square.view().data, staged.data, bytes);
    if (!cholesky(square, damping)) return false;
    Runtime::of(device_).copy_now(staged.data, square.view().data, bytes);
    copy({.from = staged, .to = corner});
    if (end == size) break;

    const TensorView right = rows.slice(1, end, size - end);
    substitute({.triangle = transposed(corner), .x = right});
    add_product({transposed(right), right, factor_.view.slice(0, end, size - end).slice(1, end, size - end),
                 -1,
                 /*upper=*/true});
    if (poll_) poll_();
  }
  return true;
}

void Gptq::solve(const SubstitutionCall& call) const {
  const std::int64_t size = std::ssize(inputs_);
  const TensorView triangle = call.upper ? factor_.view : transposed(factor_.view);
  const std::int64_t panels = ceil_div(size, kPanel);
  for (std::int64_t i = 0; i < panels; ++i) {
    const std::int64_t first = (call.upper ? panels - 1 - i : i) * kPanel;
    const std::int64_t width = std::min(kPanel, size - first);
    const TensorView columns = triangle.slice(1, first, width);
    SubstitutionCall panel = call;
    panel.triangle = columns;
    for (TensorView* rows : {&panel.triangle, &panel.x, &panel.weights, &panel.groups, &panel.factors}) {
      if (*rows) *rows = rows->slice(0, first, width);
    }
    substitute(panel);
    if (i == panels - 1) break;
    const std::int64_t rest = call.upper ? 0 : first + width;
    const std::int64_t count = call.upper ? first : size - rest;
    add_product({columns.slice(0, rest, count), panel.x, call.x.slice(0, rest, count), -1});
    if (poll_) poll_();
  }
}

std::vector<float> Gptq::importance() const {
  const std::vector<float> roots = diagonal(factor_.view);
  std::vector<float> values(roots.size());
  for (std::size_t k = 0; k < roots.size(); ++k) values[inputs_[k]] = roots[k] * roots[k];
  return values;
}

FloatMatrix Gptq::fit(const TensorView& weight, const Moments& moments) const {
  // With the dense weights W, the outputs are too large by d = (x - dense_x) W^T + residual - dense_residual.
  // The part of that which x explains is x H^-1 x^T d.
  const DeviceArray dense = copied({.from = transposed(weight)});
  const auto explained = [&](const Moments::Drift& drift) {
    DeviceArray part = drift.residual.view ? copied({.from = drift.residual.view})
                                           : zeros(weight.shape[1], weight.shape[0], device_);
    add_product({drift.inputs.view, dense.view, part.view});
    part = copied({.from = part.view, .rows = order_.view});
    solve({.x = part.view});
    return part;
  };
  // Between the two substitutions, the rows are the parts of d along uncorrelated directions of x.
  DeviceArray change = explained(moments.drifts[0]);
  const DeviceArray other = explained(moments.drifts[1]);
  const std::vector<float> noise = row_squares(copied({.from = change.view, .minus = other.view}).view);
  const auto scale = [&](const TensorView& rows, const std::vector<float>& factors) {
    copy({.from = rows, .to = rows, .row_factors = to_device(factors, device_).view});
  };
  scale(other.view, std::vector<float>(noise.size(), -1));
  copy({.from = change.view, .to = change.view, .minus = other.view});
  scale(change.view, trust(row_squares(change.view), noise));
  solve({.x = change.view, .upper = true});
  change = copied({.from = change.view, .rows = places_.view});
  return to_host({.from = transposed(dense.view), .minus = transposed(change.view)});
}

QuantizedMatrix Gptq::quantize(const FloatMatrix& weight, std::span<const float> factors,
                               const GridRule& rule, bool act_order) const {
  const std::int64_t size = std::ssize(inputs_);
  const std::int64_t rows = weight.rows();
  check_shape("weight", weight.view(), {kAnySize, size});
  QuantizedMatrix matrix = blank_matrix(rows, size, rule);
  const bool reordered = act_order && matrix.groups() > 1;
  if (reordered) matrix.input_order.assign(inputs_.rbegin(), inputs_.rend());

  // By position in `inputs_`, and then by stored column.
  std::vector<std::int32_t> groups(size);
  std::vector<float> sorted_factors(size);
  std::vector<std::int32_t> positions(size);
  std::vector<float> costs(size);
  const std::vector<float> by_input = importance();
  for (std::int32_t k = 0; k < size; ++k) {
    const std::int64_t column = reordered ? size - 1 - k : inputs_[k];
    groups[k] = static_cast<std::int32_t>(column / matrix.group_size);
    sorted_factors[k] = factors[inputs_[k]];
    positions[column] = k;
    costs[column] = by_input[inputs_[k]] / (sorted_factors[k] * sorted_factors[k]);
  }

  FloatMatrix scales(matrix.groups(), rows);
  FloatMatrix zero_points(matrix.groups(), rows);
  for_each_row(rows, 32 * size, [&](std::int64_t n) {
    std::vector<float> stored(size);
    for (std::int64_t c = 0; c < size; ++c) {
      const std::int64_t input = reordered ? matrix.input_order[c] : c;
      stored[c] = weight[n][input] * factors[input];
    }
    for (std::int64_t j = 0; j < matrix.groups(); ++j) {
      const Grid grid = choose_grid(group_of(stored, j, matrix), &costs[j * matrix.group_size], rule);
      set_grid(matrix, n, j, grid);
      scales[j][n] = grid.scale;
      zero_points[j][n] = grid.zero;
    }
  });

  const DeviceArray codes =
      copied({.from = transposed(to_device(weight.view(), device_).view), .rows = order_.view});
  solve({.x = zeros(size, rows, device_).view,
         .upper = true,
         .weights = codes.view,
         .groups = to_device(groups, device_).view,
         .factors = to_device(sorted_factors, device_).view,
         .scales = to_device(scales.view(), device_).view,
         .zeros = to_device(zero_points.view(), device_).view,
         .top = static_cast<float>((1 << rule.bits) - 1)});
  copied({.from = transposed(codes.view), .columns = to_device(positions, device_).view}, DType::uint8)
      .download({matrix.codes.data(), DType::uint8, {rows, size}});
  return matrix;
}

}  // namespace halfbyte::quantize
