// Quantized activations, and the operator that makes them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "halfbyte/device.h"
#include "halfbyte/quantized_matrix.h"
#include "halfbyte/tensor.h"

namespace halfbyte {

enum class CodeType {
  int4,   ///< Two's complement, in groups of 64.
  uint4,  ///< 0 to 15 with no zero point, in groups of 64.
  e2m1,   ///< NVFP4, in groups of 16. Zero is never written with a sign.
  int8,   ///< One scale for each row.
  e4m3,   ///< FP8, with one scale for each row.
};

constexpr int bits_of(CodeType type) { return type == CodeType::int8 || type == CodeType::e4m3 ? 8 : 4; }

/// The columns of a row of `width` that share a scale.
constexpr std::int64_t group_size_of(CodeType type, std::int64_t width) {
  if (bits_of(type) == 8) return width;
  return type == CodeType::e2m1 ? 16 : 64;
}

constexpr std::int64_t groups_of(CodeType type, std::int64_t width) {
  return bits_of(type) == 8 ? 1 : (width + group_size_of(type, width) - 1) / group_size_of(type, width);
}

/// The bytes of a row of codes. A short last group is filled up with zeros.
constexpr std::int64_t code_bytes_of(CodeType type, std::int64_t width) {
  return groups_of(type, width) * group_size_of(type, width) * bits_of(type) / 8;
}

/// M rows of K activations, as contiguous tensors on one device. Each stands for its code times its scale.
struct ActivationCodes {
  CodeType type = CodeType::int4;
  TensorView codes;     ///< uint8 [M, code_bytes_of(type, K)]. Of two nibbles, the low one comes first.
  TensorView scales;    ///< float32 [M, groups_of(type, K)]
  TensorView low_rank;  ///< float32 [M, R]: the down projection of the rows. No tensor at rank 0.
};

/// How rows v of K values become codes. With r() rounding to `dtype`, a = max |u| over a group, and each step
/// in float32:
///
///     u = r(r(v + shift) / smooth)         for e4m3: (v + shift) * (1 / smooth)
///
///     type          s                      scale     code, rounded to even and clamped
///     int4, uint4   a * (1 / Q)            r(s)      u / s                    Q = 7, 15
///     e2m1          min(a * (1 / 6), 448)  e4m3(s)   u / s
///     int8          a / Q, or int8.scale   r(s)      round(u / s) + int8.zero Q = int8.levels
///     e4m3          a * (1 / 448)          s         u * (1 / s)
///
/// A group whose s is below the smallest normal float32 has scale 0 and codes 0. A NaN or an infinity makes
/// its group's scale NaN or infinite, unless that is fixed.
struct ActivationQuantizer {
  CodeType type = CodeType::int4;
  DType dtype = DType::bfloat16;  ///< float32 rounds nothing.

  float shift = 0;
  TensorView smooth;  ///< float32 [K], or no tensor for ones.

  /// [R, K] with contiguous rows, or no tensor; on a GPU it has the type of x. low_rank = v * down^T.
  TensorView down;

  Int8Inputs int8;

  /// For int4 and int8 with scales of their own: scale = r(a / Q) and code = r(u * r(Q / a)), as in
  /// Nunchaku's stand-alone quantizers. A Q / a that would overflow `dtype` is not rounded.
  bool by_reciprocal = false;

  /// x has 2K columns, and v[j] = r(x[2j] * r(gelu(x[2j + 1]))). Only for int8, and without `down`.
  bool glu = false;
};

/// Quantizes x [M, K], whose rows may have any stride, into `out`, which has the quantizer's type. All
/// tensors lie on one device. On a GPU x has 16 bits, and the call is queued on `stream`.
void quantize_activations(const TensorView& x, const ActivationQuantizer& quantizer,
                          const ActivationCodes& out, Stream stream = {}, Workspace workspace = {});

/// Enough workspace for any call of up to `rows` rows of `width` values. A call that needs a workspace and is
/// given none takes one from the stream-ordered allocator.
std::size_t quantize_workspace_bytes(const ActivationQuantizer& quantizer, std::int64_t rows,
                                     std::int64_t width, Device device);

}  // namespace halfbyte
