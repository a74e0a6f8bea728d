// GPTQ: rounds the inputs one after another, and makes up for each error in those that follow.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "quantize/grid.h"
#include "quantize/moments.h"

namespace halfbyte::quantize {

/// Serves all the matrices that read one input. The factorization, the fit and the rounding run on the device
/// of the moments, and the search for each group's range on the host.
class Gptq {
 public:
  /// `moments` are the finite `Moments::inputs`. `damping` is the share of their mean diagonal that is added.
  explicit Gptq(const TensorView& moments, double damping = 0.01, Poll poll = {});

  /// What a squared error in each input's weight costs, once the other weights have made up for it.
  std::vector<float> importance() const;

  /// The weights whose outputs, for the quantized model's inputs, are nearest to the dense model's outputs.
  /// So they make up for the errors of all earlier layers. `weight` is a float matrix [N, K] on the device.
  FloatMatrix fit(const TensorView& weight, const Moments& moments) const;

  /// Rounds the weights with column i multiplied by `factors[i]`.
  ///
  /// The largest inputs are always rounded first. With `act_order` the groups follow that order too, which
  /// gives the matrix an input order; without, they are runs of neighbours.
  QuantizedMatrix quantize(const FloatMatrix& weight, std::span<const float> factors, const GridRule& rule,
                           bool act_order) const;

 private:
  bool factorize(const TensorView& moments, float damping);

  /// Solves U x = b, or U^T x = b if not `call.upper`, for all rows of `call.x`.
  void solve(const SubstitutionCall& call) const;

  Poll poll_;
  Device device_;
  std::vector<std::int32_t> inputs_;  ///< By rising size. The factor's rows and columns are in this order.
  DeviceArray order_;                 ///< `inputs_` on the device.
  DeviceArray places_;                ///< Its inverse.
  DeviceArray factor_;                ///< The upper triangle U of the damped moments U^T U.
};

}  // namespace halfbyte::quantize
