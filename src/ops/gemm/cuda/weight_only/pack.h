// Host code that stages tiles for packing, and reads packed ones. It is built and tested without CUDA.
#pragma once

#include <atomic>
#include <cstddef>
#include <span>
#include <vector>

#include "halfbyte/quantized_matrix.h"
#include "ops/gemm/cuda/output.h"
#include "ops/gemm/cuda/weight_only/input_order.h"
#include "ops/gemm/cuda/weight_only/staged_tiles.h"
#include "ops/gemm/linear.h"
#include "weights/code_reader.h"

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

/// What a matrix has on the device beside its tiles.
struct PackedTables {
  std::vector<ChannelAffine> affine;  ///< For whole tiles of channels.
  std::vector<std::uint16_t> order;   ///< The arrays of an InputOrder.
};

/// One matrix as the device holds it.
struct PackedImage : PackedTables {
  std::vector<std::byte> tiles;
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

/// Stages a matrix a few panels at a time, so that no copy of all its codes is made. It brings them into
/// kernel groups, or converts dense weights to the layer's type. The matrix and the reader must outlive it.
class TileStager {
 public:
  TileStager(const WeightStorage& storage, const ops::HostMatrix& matrix, const layouts::CodeReader& codes);

  const TileLayout& layout() const { return layout_; }

  /// Writes the staged tiles of some panels, on all threads. Throws an ArgumentError if a finite dense
  /// weight overflows.
  void stage(int first_panel, int panels, std::byte* staged);

  // These are complete once every panel has been staged.
  const PackedTables& tables() const { return tables_; }
  ExactParameters exact_parameters() const;

 private:
  void stage_codes(layouts::Range channels, std::byte* staged);
  void stage_dense(layouts::Range channels, std::byte* staged) const;

  WeightFormat format_;
  TileLayout layout_;
  ops::HostMatrix matrix_;
  const layouts::CodeReader& codes_;
  PackedTables tables_;
  std::vector<int> exponents_;
  std::atomic<bool> scales_exact_ = true;
};

/// Writes the float32 weights [N, K]. `format` is in kernel groups.
void unpack_weights(const WeightFormat& format, const PackedImage& image, const ExactParameters& exact,
                    float* weight);

}  // namespace halfbyte::cuda
