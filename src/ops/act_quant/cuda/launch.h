// An `ActivationQuantizer` on a GPU: its arguments as the kernels take them, and its launches.
#pragma once

#include "core/arena.h"
#include "ops/act_quant/cuda/kernels.h"

namespace halfbyte::ops {

/// Throws an ArgumentError for more rows than a grid can cover.
int launchable_rows(std::int64_t rows);

/// Throws an ArgumentError if 4-bit codes are misaligned.
cuda::scaled::Codes device_codes(const ActivationCodes& codes, std::int64_t width);

cuda::scaled::Quantizer device_quantizer(const ActivationQuantizer& quantizer,
                                         const cuda::scaled::Codes& out);

/// A down projection in slices of `slice_columns`, with its parts in `arena`.
struct SlicedProjection {
  cuda::scaled::Projection projection;
  cuda::scaled::RankSum sum;  ///< As yet without an output.

  SlicedProjection() = default;
  SlicedProjection(const TensorView& down, std::int64_t rows, int slices, Arena& arena);

  /// In the slices of a group pass, which are the most that any pass makes.
  SlicedProjection(const TensorView& down, std::int64_t rows, Arena& arena);
};

/// Does what `pass` describes, with codes of any type or none, and the down projection. Returns the sum if it
/// is still to be done, and else one of rank 0. With `sums_later` it is always left.
cuda::scaled::RankSum launch_quantizer(const cuda::Queue& queue, cuda::scaled::RowPass pass,
                                       const SlicedProjection& sliced, bool sums_later, DType dtype);

}  // namespace halfbyte::ops
