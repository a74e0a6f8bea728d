// The weights of SVDQuant and W8A8 layers on the CPU: panels, and what each channel has beside them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "core/arithmetic.h"
#include "device/cpu/isa.h"
#include "ops/gemm/call.h"
#include "ops/gemm/cpu/panels.h"

namespace halfbyte::cpu {

/// All but the low-rank branch. Padding stands for 0.
struct ResidualPanels {
  static constexpr int kColumnMultiple = 64;
  static constexpr int kLargestGroup =
      512;  ///< A W8A8 layer's codes are multiplied so many columns at a time.

  /// Only the sizes.
  explicit ResidualPanels(const LinearFormat& format);
  ResidualPanels(const SvdqWeights& weights, const LinearFormat& format, const LinearOptions& options);

  /// The weights that it was made from, at rank 0.
  SvdqWeights unpack() const;
  std::size_t bytes() const;

  /// The words from a column that is a multiple of 8, up to the end of its group.
  const std::byte* codes_at(std::int64_t panel, std::int64_t column) const {
    const std::int64_t group_size = packed.layout.format.group_size;
    return packed.group(panel, column / group_size) + packed.layout.header_bytes +
           column % group_size * (kPanelChannels / 8) * bits_of(type);
  }

  CodeType type;
  std::int64_t columns;  ///< Padded.
  PackedWeights packed;

  // One for each padded channel.
  std::vector<float> factors;  ///< What a finished sum is multiplied by.
  std::vector<float> bias;
  std::vector<float> fp8_factors;  ///< fp8 compute type: what the scales are multiplied by before rounding.
  std::vector<std::int32_t> zero_sums;  ///< W8A8: the inputs' zero times the sum of the weights.

  SvdqWeights description;  ///< Without codes, scales and ranks.
};

/// In the layer's type.
struct LowRankPanels {
  LowRankPanels(const LowRank& low_rank, const LinearFormat& format);
  LowRank unpack(const LinearFormat& format) const;
  std::size_t bytes() const { return 2 * (down.size() + up.size()); }

  std::int64_t padded_rank;         ///< A multiple of 16.
  std::vector<std::uint16_t> down;  ///< [rank, K]
  std::vector<std::uint16_t> up;    ///< [panels, padded_rank, 32]
};

struct SvdqPanels {
  /// On the compute types without codes it still holds the shift, the smoothing and the down projection.
  ActivationQuantizer quantizer() const;

  LinearFormat format;
  std::shared_ptr<const ResidualPanels> residual;
  LowRankPanels low_rank;
};

}  // namespace halfbyte::cpu

namespace halfbyte {
/// A row's bits depend on neither the other rows nor the number of threads.
HALFBYTE_DECLARE_FOR_ISAS(void svdq_gemm(const SvdqPanels& weights, const GemmCall& call);)
}  // namespace halfbyte
