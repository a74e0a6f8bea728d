#include "ops/scaled/cuda_quantize.h"

#include "core/check.h"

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

bool launch_quantizer(const cuda::Queue& queue, const RowPass& pass, const Projection& projection,
                      DType dtype) {
  if (pass.wide.data == nullptr && bits_of(pass.quantizer.out.type) == 4) {
    run(queue, GroupPass{pass.x, pass.rows, pass.quantizer, projection}, dtype);
    return projection.rank == 0;
  }
  if (projection.rank > 0) run(queue, GroupPass{pass.x, pass.rows, {}, projection}, dtype);
  run(queue, pass, dtype);
  return true;
}

BorrowedWorkspace::BorrowedWorkspace(const cuda::Queue& queue, Workspace given, std::size_t bytes)
    : data_(given.data), device_(queue.device) {
  if (given.data != nullptr && given.bytes < bytes) {
    fail("workspace: expected at least ", bytes, " bytes, found ", given.bytes);
  }
  if (given.data != nullptr || bytes == 0) return;
  owned_ = Runtime::of(queue.device).allocate_on(queue.stream, bytes);
  data_ = owned_.get();
}

void cuda_quantize(const TensorView& x, const ActivationQuantizer& quantizer, const ActivationCodes& out,
                   Stream stream, Workspace workspace) {
  const cuda::Queue queue{x.device, stream};
  const int rows = launchable_rows(x.shape[0]);
  const std::int64_t width = x.shape[1] / (quantizer.glu ? 2 : 1);
  const BorrowedWorkspace borrowed(queue, workspace, cuda_quantize_workspace_bytes(quantizer, rows, width));
  Arena arena = borrowed.arena();
  SlicedProjection sliced(quantizer.down, rows, GroupPass::kSliceColumns, arena);
  sliced.sum.sums = static_cast<float*>(out.low_rank.data);
  const RowPass pass{Matrix::of(x), rows, device_quantizer(quantizer, device_codes(out, width)), sliced.sum};
  if (!launch_quantizer(queue, pass, sliced.projection, x.dtype)) {
    run(queue, CodePass{.rows = rows, .rank_sum = sliced.sum}, x.dtype);
  }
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
