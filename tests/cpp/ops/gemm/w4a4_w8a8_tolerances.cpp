// Rounding errors are independent, so they add up like the root of the sum of the squared terms. Each
// allowance is about eight standard deviations.
#include "ops/gemm/w4a4_w8a8_tolerances.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "core/arithmetic.h"
#include "ops/gemm/reference.h"

namespace halfbyte::test {
namespace {

constexpr double kFloat32 = 0x1p-24;

/// As a share of the norm of the residual's terms.
double residual_error(const LinearFormat& format, bool gpu, bool normed) {
  const double root = std::sqrt(format.in_features);
  const double sums = kFloat32 * (64 + 4 * root);
  if (format.weight_type() == CodeType::int8) {
    // A norm in float32 moves a few values across a tie. One step is up to 8 / 127 of a typical term.
    return sums + (normed ? 3 * 8 / 127.0 / root : 0);
  }
  // Each value moves by up to 1 / 254 of its block's largest, which `uneven_rows` makes 5 typical ones.
  if (format.compute == Activations::int8) return 0.1;
  if (!gpu) return sums;
  // Tensor cores keep about 14 bits of a sum of FP8 products. Other operands are rounded to 16 bits.
  return format.compute == Activations::fp8 ? 0x1p-11 * (1 + root) : 5 * unit_roundoff(format.dtype);
}

/// How far the outputs move when z moves by its tolerance: all one way, by turns, or at random.
reference::EpilogueOutputs spread_of(const GemmCall& call, const std::vector<double>& z,
                                     const std::vector<double>& tolerances,
                                     const reference::EpilogueOutputs& exact) {
  reference::EpilogueOutputs spread{std::vector<double>(exact.y.size()),
                                    std::vector<double>(exact.pool.size()),
                                    std::vector<double>(exact.sums.size())};
  const bool mixes = call.epilogue.stage.index() > 1;
  for (int pattern = 0; pattern < (mixes ? 8 : 4); ++pattern) {
    std::vector<double> moved = z;
    for (std::size_t i = 0; i < z.size(); ++i) {
      const std::uint64_t down = pattern < 4 ? pattern + pattern / 2 * i : random_bits(pattern, i);
      moved[i] += down % 2 == 0 ? tolerances[i] : -tolerances[i];
    }
    const reference::EpilogueOutputs found = reference::finish(call, std::move(moved));
    for (const auto part : {&reference::EpilogueOutputs::y, &reference::EpilogueOutputs::pool,
                            &reference::EpilogueOutputs::sums}) {
      for (std::size_t i = 0; i < (exact.*part).size(); ++i) {
        (spread.*part)[i] = std::max((spread.*part)[i], std::abs((found.*part)[i] - (exact.*part)[i]));
      }
    }
  }
  if (exact.sums.empty()) return spread;

  // The attention's sums have terms of both signs, which any one pattern may cancel. Their magnitudes cannot.
  std::vector<double> sizes = z;
  for (double& size : sizes) size = std::abs(size);
  const std::vector<double> low = reference::finish(call, sizes).sums;
  for (std::size_t i = 0; i < z.size(); ++i) sizes[i] += tolerances[i];
  const std::vector<double> high = reference::finish(call, sizes).sums;
  std::ranges::transform(high, low, spread.sums.begin(), std::minus());
  return spread;
}

Expected expectation(std::vector<double> values, std::vector<double> tolerances, DType dtype,
                     std::int64_t columns) {
  double squared_tolerance = 0;
  double squared_norm = 0;
  for (std::size_t i = 0; i < values.size(); ++i) {
    tolerances[i] += unit_roundoff(dtype) * (std::abs(values[i]) + tolerances[i]) + kFloat32;
    squared_tolerance += tolerances[i] * tolerances[i];
    squared_norm += values[i] * values[i];
  }
  // Even a final rounding, which can reach its allowance, is less than half of that on average.
  return {std::move(values), std::move(tolerances), 0.6 * std::sqrt(squared_tolerance / squared_norm),
          std::max<std::int64_t>(columns, 1)};
}

}  // namespace

SvdqExpectation expect_svdq(const GemmCall& call, const SvdqWeights& weights, Activations compute,
                            DeviceKind device, DType dtype) {
  const bool gpu = device == DeviceKind::cuda;
  const LinearFormat format = svdq_format(weights, compute);
  const reference::SvdqAccumulators z = reference::svdq_accumulators(call, weights, compute);
  const double residual = residual_error(format, gpu, static_cast<bool>(call.norm_weight));
  const double low_rank =
      0x1p-16 + (gpu ? 5 * unit_roundoff(dtype) : 0) + (gpu && compute == Activations::fp8 ? residual : 0);
  // A GPU may round z to 16 bits for a stage that mixes its elements.
  const bool mixes = call.epilogue.stage.index() > 1;
  const double own = 16 * kFloat32 + (gpu && mixes ? 3 * unit_roundoff(dtype) : 0);
  std::vector<double> tolerances(z.values.size());
  for (std::size_t i = 0; i < tolerances.size(); ++i) {
    // Errors in the down projection go by its terms, of which a low rank may leave little.
    const double norms = residual * z.residual_norms[i] + low_rank * z.low_rank_norms[i];
    tolerances[i] =
        norms + own * std::abs(z.values[i]) + (format.rank > 0 ? 0x1p-18 * z.residual_norms[i] : 0);
  }

  reference::EpilogueOutputs exact = reference::finish(call, z.values);
  reference::EpilogueOutputs spread = spread_of(call, z.values, tolerances, exact);
  // A GPU's tanh has 11 bits. A sigmoid's error goes by what it multiplies.
  const bool halved = exact.y.size() * 2 == z.values.size();
  const bool sigmoid = call.epilogue.nonlinearity != Nonlinearity::none || halved || call.epilogue.gate;
  for (std::size_t i = 0; sigmoid && !mixes && i < exact.y.size(); ++i) {
    double factor = halved ? z.values[2 * i] * z.values[2 * i + 1] : z.values[i];
    if (call.epilogue.gate) factor *= 3;  // The largest of `other`.
    spread.y[i] += (gpu ? 0x1p-10 : 0x1p-20) * std::abs(factor);
  }

  const bool pooled = !exact.pool.empty();
  const std::int64_t columns = output_columns(format.out_features, call.epilogue);
  // The pool may be taken of the rounded y, and the means of its errors are not those of z's.
  for (double& tolerance : spread.pool) tolerance += gpu ? 4 * unit_roundoff(dtype) : 0x1p-18;
  return {expectation(std::move(exact.y), std::move(spread.y), call.y.dtype, columns),
          expectation(pooled ? exact.pool : exact.sums, pooled ? spread.pool : spread.sums, DType::float32,
                      pooled ? columns / 3 * 2 : LinearAttention::kHeadSize)};
}

}  // namespace halfbyte::test
