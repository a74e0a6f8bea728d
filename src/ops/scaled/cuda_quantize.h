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

/// Writes x's codes, of any type. Returns whether the projection's sums have been written too.
bool launch_quantizer(const cuda::Queue& queue, const cuda::scaled::RowPass& pass,
                      const cuda::scaled::Projection& projection, DType dtype);

/// The call's own workspace if it has one, else one from the stream-ordered allocator.
class BorrowedWorkspace {
 public:
  BorrowedWorkspace(const cuda::Queue& queue, Workspace given, std::size_t bytes);
  Arena arena() const { return {data_, device_}; }

 private:
  std::shared_ptr<void> owned_;
  void* data_;
  Device device_;
};

void cuda_quantize(const TensorView& x, const ActivationQuantizer& quantizer, const ActivationCodes& out,
                   Stream stream, Workspace workspace);
std::size_t cuda_quantize_workspace_bytes(const ActivationQuantizer& quantizer, std::int64_t rows,
                                          std::int64_t width);

}  // namespace halfbyte::ops
