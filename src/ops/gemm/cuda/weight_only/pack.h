// Host code that writes and reads the tile layout. It is built and tested without CUDA.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "halfbyte/quantized_matrix.h"
#include "ops/gemm/cuda/output.h"
#include "ops/gemm/cuda/weight_only/input_order.h"
#include "ops/gemm/cuda/weight_only/tile_layout.h"

namespace halfbyte::cuda {

/// A layer's format as the kernels see it, and where its parts lie in one allocation: the tiles of all
/// matrices, their `ChannelAffine`s, and the input order.
struct WeightStorage {
  explicit WeightStorage(const LinearFormat& source);

  std::size_t affine_bytes() const { return sizeof(ChannelAffine) * layout.channel_tiles * kTileChannels; }

  WeightFormat format;
  TileLayout layout;
  std::size_t affine_offset;
  std::size_t order_offset;
  std::size_t bytes;
};

/// One matrix as it is uploaded.
struct PackedImage {
  std::vector<std::byte> tiles;
  std::vector<ChannelAffine> affine;  ///< For whole tiles of channels.

  std::vector<std::uint16_t> order;  ///< The arrays of an InputOrder.
};

/// The original [N, groups] values, where the tiles' 16 bits do not give them back. They stay on the host.
struct ExactParameters {
  std::vector<float> scales;
  std::vector<float> offsets;

  // For each channel of float codes: the two parts of its `ChannelAffine::scale`, whose product is rounded.
  std::vector<ChannelScale> channel_scales;
  std::vector<int> exponents;  ///< Its scales are the stored ones times two to this power.
};

/// An image of the right size, with zeros for weights. `format` is in kernel groups.
PackedImage blank_image(const WeightFormat& format);

/// The arrays of an InputOrder, from the input of each column (-1 for padding).
std::vector<std::uint16_t> pack_order(const WeightFormat& format, std::span<const std::int32_t> input_order);

/// Brings the matrix into kernel groups, unless it has them.
PackedImage pack_quantized(const QuantizedMatrix& matrix, std::span<const float> bias,
                           ExactParameters& exact);

/// Throws an ArgumentError if a finite weight overflows `dtype`.
PackedImage pack_dense(const TensorView& weight, std::span<const float> bias, DType dtype);

/// Writes the float32 weights [N, K]. `format` is in kernel groups.
void unpack_weights(const WeightFormat& format, const PackedImage& image, const ExactParameters& exact,
                    float* weight);

}  // namespace halfbyte::cuda
