// What a GEMM does to its accumulators z [M, N] before they leave the kernel. z is float32, and holds the
// bias and any low-rank branch.
#pragma once

#include <cstdint>
#include <variant>

#include "halfbyte/activation_codes.h"
#include "halfbyte/gating.h"
#include "halfbyte/tensor.h"

namespace halfbyte {

enum class Nonlinearity {
  none,
  gelu,  ///< The tanh form.
  silu,
  glu,     ///< z[2j] * gelu(z[2j + 1]), so y has N / 2 columns. It takes no further stage.
  swiglu,  ///< silu(z[2j]) * z[2j + 1], so y has N / 2 columns. It takes no further stage.
  tanh,
  sigmoid,
};

/// Rounds z to the quantizer's `dtype` and quantizes it as the next layer's input. y is optional.
struct Requantization {
  ActivationQuantizer quantizer;
  ActivationCodes out;
};

/// z is [Q | K | V] in equal thirds, each a run of heads of 128. Each head of Q and K gets an RMS norm, and
/// then its channels 2i and 2i + 1 are turned by angle i. V is stored as it is.
struct RotatedHeads {
  static constexpr int kHeadSize = 128;
  static constexpr int kPoolRows = 128;

  TensorView query_norm_weight;  ///< float32 [128]
  TensorView key_norm_weight;    ///< float32 [128]
  float epsilon = 1e-6F;

  /// Contiguous float32 [P, 64, 2], the sine first. P divides M, and row m takes entry m % P.
  TensorView rotary;

  /// An optional output, contiguous float32 [ceil(M / 128), 2N / 3]: the mean of each 128 rows of the
  /// finished Q and K. A short last run is the mean of the rows that it has.
  TensorView pool;
};

/// ReLU linear attention (LiteLA) with heads of 32. The first third of z is Q; in the rest, each head's K is
/// followed by its V. Over the tokens t of one batch item, and for each head:
///
///     sums[j, i] = sum_t V[t, j] * relu(K[t, i])          with V[t, 32] = 1
///     o[t, j]    = sum_i sums[j, i] * relu(Q[t, i])
///     y[t, j]    = o[t, j] / (o[t, 32] + epsilon)         so y has N / 3 columns
struct LinearAttention {
  static constexpr int kHeadSize = 32;

  std::int64_t tokens = 0;  ///< The rows of one batch item. It divides M.
  float epsilon = 1e-6F;
  TensorView sums;  ///< An optional output, contiguous float32 [M / tokens, N / 96, 33, 32].
};

/// Every GEMM takes this type, and refuses with an UnsupportedError the parts that its kernels lack:
///
///     SVDQuant and W8A8           gelu, silu or glu, and then at most one further stage;
///                                 or else `residual` with `residual_gate`
///     weight-only, W8A8 of rank 0 one of swiglu, `gate` and `residual`
///     weight-only                 `row_scales`
struct Epilogue {
  Nonlinearity nonlinearity = Nonlinearity::none;
  std::variant<std::monostate, Requantization, RotatedHeads, LinearAttention> stage;

  TensorView row_scales;  ///< float32 [M]: multiplies each row of x * W^T, before the bias.

  // Each has y's shape and type, and may be y itself.
  TensorView gate;      ///< y = silu(gate) * z
  TensorView residual;  ///< y = residual + z

  Gating gating{};  ///< Takes the place of SiLU in `swiglu` and `gate`.

  /// [B, N] of y's type, a row for each batch item as in `AdaptiveNorm`: y = residual + residual_gate * z.
  TensorView residual_gate;
};

}  // namespace halfbyte
