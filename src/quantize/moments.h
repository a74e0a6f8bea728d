// What the calibrated methods need to know of a layer's inputs, whatever the number of tokens.
#pragma once

#include <array>
#include <vector>

#include "quantize/device_matrix.h"

namespace halfbyte::quantize {

/// Float matrices on one device, with a row for each token.
struct LayerSample {
  TensorView x;  ///< The inputs, as the layers that are quantized so far make them.

  // Optional.
  TensorView dense_x;                   ///< The inputs in the dense model.
  TensorView residual, dense_residual;  ///< With `dense_x`: what the outputs are added to in each model.
  std::vector<float> weights;           ///< Multiplies each token's errors.
};

/// Means over the tokens.
struct Moments {
  explicit Moments(const LayerSample& sample, const Poll& poll = {});

  /// The upper triangle of x^T x. An error e in a row of weights changes that output by e * this * e^T in the
  /// mean square.
  DeviceArray inputs;

  /// How the quantized model has left the dense one.
  struct Drift {
    DeviceArray inputs;    ///< x^T (x - dense_x), if there is a `dense_x`.
    DeviceArray residual;  ///< x^T (residual - dense_residual), if there are those.
  };

  /// The parts that the first and the second half of the tokens add. What they disagree on is chance.
  std::array<Drift, 2> drifts;
};

/// Weights that make each token's errors relative to the size of its row of `y`. A few tokens have rows a
/// hundred times as large as the others, and the norms that read them scale their errors down too.
std::vector<float> relative_weights(const TensorView& y);

}  // namespace halfbyte::quantize
