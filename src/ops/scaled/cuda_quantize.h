// An `ActivationQuantizer` on a GPU: its arguments as the kernels take them, and its launches.
#pragma once

#include "core/arena.h"
#include "cuda/scaled/kernels.h"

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
  SlicedProjection(const TensorView& down, std::int64_t rows, int slice_columns, Arena& arena);
};

/// With a group pass before it, if there are ranks.
void launch_row_pass(const cuda::Queue& queue, const cuda::scaled::RowPass& pass,
                     const cuda::scaled::Projection& projection, DType dtype);

void cuda_quantize(const TensorView& x, const ActivationQuantizer& quantizer, const ActivationCodes& out,
                   Stream stream, Workspace workspace);
std::size_t cuda_quantize_workspace_bytes(const ActivationQuantizer& quantizer, std::int64_t rows,
                                          std::int64_t width);

}  // namespace halfbyte::ops
