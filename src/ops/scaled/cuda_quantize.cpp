#include "ops/scaled/cuda_quantize.h"

#include "core/check.h"
#include "ops/workspace.h"

namespace halfbyte::ops {

using namespace cuda::scaled;

Codes device_codes(const ActivationCodes& codes, std::int64_t width) {
  const auto alignment = std::min<std::uintptr_t>(group_size_of(codes.type, width) / 2, 16);
  if (bits_of(codes.type) == 4 && reinterpret_cast<std::uintptr_t>(codes.codes.data) % alignment != 0) {
    fail("codes: expected an address that is a multiple of ", alignment, " on a GPU, found ",
         codes.codes.data);
  }
  return {codes.type, static_cast<std::uint8_t*>(codes.codes.data), code_bytes_of(codes.type, width),
          static_cast<float*>(codes.scales.data), static_cast<int>(width)};
}

Quantizer device_quantizer(const ActivationQuantizer& quantizer, const Codes& out) {
  return {quantizer.dtype,
          quantizer.shift,
          Matrix::of(quantizer.smooth),
          quantizer.int8,
          quantizer.by_reciprocal,
          quantizer.glu,
          out};
}

SlicedProjection::SlicedProjection(const TensorView& down, std::int64_t rows, int slice_columns,
                                   Arena& arena) {
  if (!down) return;
  const auto slices = static_cast<int>(ceil_div(down.shape[1], slice_columns));
  projection = {Matrix::of(down), static_cast<int>(down.shape[0]), static_cast<int>(rows)};
  projection.parts = static_cast<float*>(arena.take(DType::float32, {slices, rows, projection.pitch()}).data);
  sum = {projection.parts, slices, projection.pitch(), projection.rank};
}

void launch_row_pass(const cuda::Queue& queue, const RowPass& pass, const Projection& projection,
                     DType dtype) {
  if (projection.rank > 0) run(queue, GroupPass{pass.x, pass.rows, {}, projection}, dtype);
  run(queue, pass, dtype);
}

void cuda_quantize(const TensorView& x, const ActivationQuantizer& quantizer, const ActivationCodes& out,
                   Stream stream, Workspace workspace) {
  const cuda::Queue queue{x.device, stream};
  const int rows = launchable_rows(x.shape[0]);
  const std::int64_t width = x.shape[1] / (quantizer.glu ? 2 : 1);
  const auto memory =
      borrow_workspace(workspace, cuda_quantize_workspace_bytes(quantizer, rows, width), x.device, stream);
  Arena arena(memory.get(), x.device);
  SlicedProjection sliced(quantizer.down, rows, GroupPass::kSliceColumns, arena);
  sliced.sum.sums = static_cast<float*>(out.low_rank.data);
  const RowPass pass{Matrix::of(x), rows, device_quantizer(quantizer, device_codes(out, width)), sliced.sum};
  if (bits_of(quantizer.type) == 8) return launch_row_pass(queue, pass, sliced.projection, x.dtype);
  run(queue, GroupPass{pass.x, rows, pass.quantizer, sliced.projection}, x.dtype);
  if (sliced.sum.rank > 0) run(queue, CodePass{.rows = rows, .rank_sum = sliced.sum}, x.dtype);
}

std::size_t cuda_quantize_workspace_bytes(const ActivationQuantizer& quantizer, std::int64_t rows,
                                          std::int64_t /*width*/) {
  Arena counter;
  const SlicedProjection sliced(quantizer.down, rows, GroupPass::kSliceColumns, counter);
  return counter.used_bytes();
}

int launchable_rows(std::int64_t rows) {
  constexpr std::int64_t kMostRows = std::int64_t{1} << 24;
  if (rows > kMostRows) fail("x: expected at most ", kMostRows, " rows in one call on a GPU, found ", rows);
  return static_cast<int>(rows);
}

}  // namespace halfbyte::ops
