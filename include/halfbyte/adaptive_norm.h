// The norm before the layers of a diffusion transformer (adaLN).
#pragma once

#include "halfbyte/tensor.h"

namespace halfbyte {

/// Replaces each row of x [M, K] before a layer reads it. With r() rounding to x's type:
///
///     r(r((x - mean(x)) / sqrt(variance(x) + epsilon)) * scale + shift)
///
/// `scale` and `shift` are [B, K], of x's type and with any row stride. B divides M, and batch item b is the
/// M / B rows from b * M / B on. Without a `scale` there is no norm.
struct AdaptiveNorm {
  TensorView scale;
  TensorView shift;
  float epsilon = 1e-6F;
};

}  // namespace halfbyte
