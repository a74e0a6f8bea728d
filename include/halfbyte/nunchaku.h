// Reading and writing the layers of Nunchaku's SVDQuant checkpoints.
//
// Each struct holds one layer's tensors under their on-disk names, as contiguous host views. T is float16 or
// bfloat16.
#pragma once

#include <cstdint>

#include <optional>
#include "halfbyte/error.h"
#include "halfbyte/quantized_matrix.h"
#include "halfbyte/svdq_weights.h"
#include "halfbyte/tensor.h"

namespace halfbyte {

/// An INT4, NVFP4 or W8A8 layer; `wscales` tells which. In the shapes, N and K are rounded up to multiples of
/// 128 (K to one of 64 for W8A8), and R to one of 16. All but the first two tensors are optional.
struct NunchakuTensors {
  TensorView qweight;    ///< int8 [N, K / 2]; W8A8: [N, K]
  TensorView wscales;    ///< INT4: T [K / 64, N]; NVFP4: E4M3 as uint8 [K / 16, N]; W8A8: T [N]
  TensorView bias;       ///< T [N]
  TensorView smooth;     ///< T [K]. Newer files name it `smooth_factor`.
  TensorView lora_down;  ///< T [K, R]. Newer files name it `proj_down`.
  TensorView lora_up;    ///< T [N, R]. Newer files name it `proj_up`.
  TensorView wtscale;    ///< NVFP4: a float [1]
  TensorView wcscales;   ///< NVFP4: T [N]

  // No file holds these three: they follow from the model.
  std::int64_t out_features = 0;
  std::int64_t in_features = 0;

  /// Whether the layer follows a GELU. An INT4 layer needs it, since its tensors do not say; others ignore
  /// it.
  std::optional<bool> shifted;
};

/// A modulation layer: 4-bit weights in groups of 64, for 16-bit activations. G is K / 64, or that rounded up
/// to a multiple of 16.
struct NunchakuW4A16Tensors {
  TensorView qweight;  ///< int32 [N / 4, K / 2]
  TensorView wscales;  ///< T [G, N]
  TensorView wzeros;   ///< T [G, N]: float offsets
};

/// The layer, exactly, without the padding of N and K. Throws a CheckpointError if a tensor is missing, has
/// the wrong shape or type, or holds impossible values.
SvdqWeights unpack(const NunchakuTensors& layer);

/// The rows keep their stored order, in which the chunks of a modulation are interleaved.
QuantizedMatrix unpack(const NunchakuW4A16Tensors& layer);

/// Fills the tensors of an INT4 layer. Only those of a low-rank branch that it lacks may be left out.
void pack(const SvdqWeights& weights, const NunchakuTensors& out);

/// Fills the tensors from a matrix of 4 bits in groups of 64, without an input order.
void pack(const QuantizedMatrix& matrix, const NunchakuW4A16Tensors& out);

}  // namespace halfbyte
