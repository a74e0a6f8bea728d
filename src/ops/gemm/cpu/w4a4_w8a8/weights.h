// The weights of SVDQuant and W8A8 layers on the CPU.
//
// As in packed_weights.h, channels are cut into panels of 32, and a panel is rows of one 32-bit word for each
// channel. A word holds 4 columns of 8 bits, or 8 of 4 bits with the first four in its low nibbles. Scales
// lie apart, so that the codes of any run of columns are one run of memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "core/arithmetic.h"
#include "device/cpu/isa.h"
#include "ops/gemm/call.h"

namespace halfbyte::cpu {

/// All but the low-rank branch. Padding stands for 0.
struct ResidualPanels {
  static constexpr int kChannels = 32;
  static constexpr int kColumnMultiple = 64;

  /// Only the sizes.
  explicit ResidualPanels(const ScaledFormat& format);
  ResidualPanels(const SvdqWeights& weights, const ScaledFormat& format);

  /// The weights that it was made from, at rank 0.
  SvdqWeights unpack() const;
  std::size_t bytes() const;

  /// The words from a column that is a multiple of 8.
  std::uint8_t* codes_at(std::int64_t panel, std::int64_t column) const {
    return static_cast<std::uint8_t*>(codes.get()) +
           (panel * columns + column) * (kChannels / 8) * bits_of(type);
  }

  CodeType type;
  std::int64_t panels;
  std::int64_t columns;  ///< Padded.
  std::int64_t groups;   ///< Of the padded columns.
  DType scale_dtype;     ///< The layer's, if that is exact.

  std::shared_ptr<void> codes;
  std::shared_ptr<void> scales;  ///< [panels, groups, 32]

  // One for each padded channel.
  std::vector<float> factors;  ///< What a finished sum is multiplied by.
  std::vector<float> bias;
  std::vector<float> fp8_factors;       ///< fp8 route: what the scales are multiplied by before rounding.
  std::vector<std::int32_t> zero_sums;  ///< W8A8: the inputs' zero times the sum of the weights.

  SvdqWeights description;  ///< Without codes, scales and ranks.
};

/// In the layer's type.
struct LowRankPanels {
  LowRankPanels(const LowRank& low_rank, const ScaledFormat& format);
  LowRank unpack(const ScaledFormat& format) const;
  std::size_t bytes() const { return 2 * (down.size() + up.size()); }

  std::int64_t padded_rank;         ///< A multiple of 16.
  std::vector<std::uint16_t> down;  ///< [rank, K]
  std::vector<std::uint16_t> up;    ///< [panels, padded_rank, 32]
};

struct ScaledPanels {
  /// On the routes without codes it still holds the shift, the smoothing and the down projection.
  ActivationQuantizer quantizer() const;

  ScaledFormat format;
  std::shared_ptr<const ResidualPanels> residual;
  LowRankPanels low_rank;
};

}  // namespace halfbyte::cpu

namespace halfbyte {
/// A row's bits depend on neither the other rows nor the number of threads.
HALFBYTE_DECLARE_FOR_ISAS(void scaled_linear(const ScaledPanels& weights, const ScaledCall& call);)
}  // namespace halfbyte
