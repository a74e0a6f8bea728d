// An `ActivationQuantizer` on a GPU: its arguments as the kernels take them, and its launches.
#pragma once

#include <optional>

#include "core/arena.h"
#include "ops/act_quant/cuda/kernels.h"

namespace halfbyte::ops {

/// Throws an ArgumentError for more rows than a grid can cover.
int launchable_rows(std::int64_t rows);

/// Throws an ArgumentError if 4-bit codes are misaligned.
cuda::act_quant::Codes device_codes(const ActivationCodes& codes, std::int64_t width);

cuda::act_quant::Quantizer device_quantizer(const ActivationQuantizer& quantizer,
                                            const cuda::act_quant::Codes& out);

/// A down projection in splits of `split_columns`, with its parts in `arena`.
struct SplitProjection {
  cuda::act_quant::Projection projection;
  cuda::act_quant::RankSum sum;  ///< As yet without an output.

  SplitProjection() = default;
  SplitProjection(const TensorView& down, std::int64_t rows, int splits, Arena& arena);

  /// In the splits of a group pass, which are the most that any pass makes.
  SplitProjection(const TensorView& down, std::int64_t rows, Arena& arena);
};

/// What only a layer adds to its quantizer.
struct LayerInput {
  cuda::act_quant::Norm norm;
  cuda::act_quant::Matrix normed;  ///< Room for x after that norm, as `NormPass` needs it.
};

/// Does what `pass` describes, with codes of any type or none, and the down projection. Returns the sum if it
/// is still to be done, and else one of rank 0. With `sums_later` it is always left.
cuda::act_quant::RankSum launch_quantizer(const cuda::Queue& queue, cuda::act_quant::RowPass pass,
                                          const SplitProjection& divided, bool sums_later, DType dtype,
                                          const std::optional<LayerInput>& layer = {});

}  // namespace halfbyte::ops
