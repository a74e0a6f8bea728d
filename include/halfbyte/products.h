#pragma once

#include "halfbyte/device.h"
#include "halfbyte/tensor.h"

namespace halfbyte {

/// Which codes share a stored element. Fields are unsigned, lowest first, and the last element may have spare
/// ones.
enum class PackedAlong {
  n,  ///< Neighbours in a row: `codes` is [..., K, ceil(N / fields)].
  k,  ///< Neighbours in a column: `codes` is [..., ceil(K / fields), N].
};

/// Which codes share a scale and a zero.
enum class ScalesPer {
  column,  ///< `scales` and `zeros` are [..., N].
  row,     ///< They are [..., K].
  group,   ///< They are [..., G, N], and row k takes those of group `g_idx[k]`.
};

/// Matrices W[..., K, N] = scale * (code - (zero + zero_offset)), read where they lie.
struct CodedMatrices {
  TensorView codes;   ///< uint8 or int32.
  TensorView scales;  ///< Any float type.
  TensorView zeros;   ///< Any float type, or int32.
  TensorView g_idx;   ///< int32 [K], with `ScalesPer::group` only.
  ScalesPer scales_per = ScalesPer::column;
  int bits = 8;  ///< 8 or 4.
  PackedAlong packed_along = PackedAlong::n;
  bool packed_zeros = false;  ///< `zeros` is int32, with fields of `bits` bits along its last axis.
  int zero_offset = 0;
};

struct MatmulOptions {
  bool accumulate = false;  ///< Adds the product to what `out` holds.
  Stream stream;
};

/// out[..., M, N] = x[..., M, K] * W, summed in float32. `x` and `out` have any float types. All tensors are
/// contiguous, lie on one device and have the same leading axes, of which there are at most two.
///
/// On a GPU it is queued on the stream, needs no workspace and can be captured in a graph. A `g_idx` outside
/// 0 to G - 1 is an ArgumentError on the CPU; a GPU would have to be waited for, so there `out` becomes NaN.
void quantized_matmul(const TensorView& x, const CodedMatrices& weights, const TensorView& out,
                      const MatmulOptions& options = {});

}  // namespace halfbyte
