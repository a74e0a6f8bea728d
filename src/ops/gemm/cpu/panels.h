// The one weight layout of all CPU kernels.
//
// Channels (rows of W) are cut into panels of 32. A panel is one run of memory, read from start to end:
//
//     group:   32 scales, then 32 zeros or offsets unless the matrix is symmetric, then its blocks
//     block:   the 32 columns (16 in groups of 16) that share one scale of the int8 activations
//     codes:   a 32-bit word for each of the 32 channels, then the next 32 words, and so on
//
// An 8-bit word holds 4 columns. A 4-bit word holds 8: the first four in its low nibbles, the others in its
// high ones. Either way a vector of words is the operand of a byte dot product whose lanes are channels, so
// no sum ever crosses lanes. Dense weights have no scales, and store a column as 32 floats of their own type.
//
// E2M1 codes lie as 4-bit integers do. E4M3 codes are read as float16, so their words have 16 bits: 2
// columns.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "halfbyte/quantized_matrix.h"
#include "ops/gather/gather.h"
#include "ops/gemm/linear.h"
#include "weights/format.h"

namespace halfbyte::cpu {

inline constexpr int kPanelChannels = 32;
inline constexpr int kBlockColumns = 32;

/// Longer groups are cut into pieces that repeat their scale.
inline constexpr int kLargestKernelGroup = 256;

/// The bytes of one word for each channel.
inline constexpr int kWordRowBytes = kPanelChannels * 4;

/// Kernels read an E2M1 code as the integer that is twice its value, and an E4M3 code as the float16 with its
/// exponent and mantissa. This is what one of those is worth.
constexpr float float_code_unit(int bits) { return bits == 4 ? 0.5F : 0x1p8F; }

/// The bytes of one channel's word.
constexpr int word_bytes(Element element) { return element == Element::e4m3 ? 2 : 4; }

struct PanelLayout {
  /// `scale_dtype` holds scales, zeros and offsets.
  PanelLayout(const WeightFormat& source, DType scale_dtype, int largest_group = kLargestKernelGroup);

  std::size_t bytes() const { return panels * panel_bytes; }
  std::int64_t group_bytes() const { return header_bytes + group_blocks * block_bytes; }

  WeightFormat format;  ///< As stored: widened and regrouped.
  DType scale_dtype;
  int block_columns = kBlockColumns;
  int group_blocks = 1;
  int header_bytes = 0;  ///< The scales, and the zeros or offsets, of one group.
  int block_bytes = 0;
  std::int64_t blocks = 0;
  std::int64_t panels = 0;
  std::int64_t panel_bytes = 0;
};

struct PackedWeights {
  std::byte* panel(std::int64_t index) const {
    return static_cast<std::byte*>(memory.get()) + index * layout.panel_bytes;
  }

  /// Its header, which its blocks follow.
  std::byte* group(std::int64_t panel_index, std::int64_t index) const {
    return panel(panel_index) + index * layout.group_bytes();
  }

  PanelLayout layout;
  std::shared_ptr<void> memory;
  std::vector<std::int32_t> input_order;
  std::vector<float> bias;  ///< Empty, or padded to whole panels.

  // These two are empty unless the matrix has float codes.
  std::vector<ChannelScale> channel_scales;
  std::vector<float> sum_factors;  ///< Channel scales times `float_code_unit`, padded to whole panels.
};

/// The matrices share one allocation.
std::vector<PackedWeights> pack_panels(std::span<const ops::HostMatrix> matrices, const WeightFormat& format,
                                       const LinearOptions& options, int largest_group = kLargestKernelGroup);

/// Fills in the codes and scales of a symmetric matrix without an input order. It may have fewer inputs than
/// the panels.
void unpack_codes(const PackedWeights& weights, QuantizedMatrix& matrix);

/// Writes W[N, K].
void dequantize(const PackedWeights& weights, float* out);

/// Writes rows of W.
void gather_rows(const PackedWeights& weights, const GatherCall& call);

}  // namespace halfbyte::cpu
