#include "ops/act_quant/cuda/launch.h"

#include <utility>

#include "core/check.h"
#include "core/workspace.h"
#include "weights/code_values.h"

namespace halfbyte::ops {

using namespace cuda::act_quant;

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
          out,
          (out.type == CodeType::int4 || out.type == CodeType::uint4) && !quantizer.by_reciprocal &&
              round_to_dtype(quantizer.shift, quantizer.dtype) == quantizer.shift};
}

SplitProjection::SplitProjection(const TensorView& down, std::int64_t rows, Arena& arena)
    : SplitProjection(down, rows, static_cast<int>(ceil_div(down.shape[1], GroupPass::kSplitColumns)),
                      arena) {}

SplitProjection::SplitProjection(const TensorView& down, std::int64_t rows, int splits, Arena& arena) {
  if (!down) return;
  projection = {Matrix::of(down), static_cast<int>(down.shape[0]), static_cast<int>(rows)};
  projection.parts = static_cast<float*>(arena.take(DType::float32, {splits, rows, projection.pitch()}).data);
  sum = {projection.parts, splits, projection.pitch(), projection.rank};
}

RankSum launch_quantizer(const cuda::Queue& queue, RowPass pass, const SplitProjection& divided,
                         bool sums_later, DType dtype, const std::optional<LayerInput>& layer) {
  const Projection& projection = divided.projection;
  const Codes& out = pass.quantizer.out;
  RankSum left = divided.sum;
  const int splits = ceil_div(pass.x.width, Fp8Pass::kSplitColumns);
  const bool one_read = gpu_info(queue.device).hopper_kernels && out.type == CodeType::e4m3 &&
                        projection.rank > 0 && projection.rank <= Fp8Pass::kMaxRank &&
                        splits <= Fp8Pass::kMaxSplits;
  Norm norm = layer ? layer->norm : Norm{};
  const bool fuses_norm =
      one_read && splits == 1 && pass.x.width % 8 == 0 && norm.scale.aligned && norm.shift.aligned;
  if (layer && norm.scale.data != nullptr && !fuses_norm) {
    run(queue, NormPass{pass.x, pass.rows, std::exchange(norm, {}), layer->normed}, dtype);
    pass.x = layer->normed;
  }
  if (out.width > 0 && bits_of(out.type) == 4) {
    run(queue, GroupPass{pass.x, pass.rows, pass.quantizer, projection, pass.wide}, dtype);
    return left;
  }
#ifdef HALFBYTE_HOPPER
  if (one_read) {
    run(queue, Fp8Pass{pass.x, pass.rows, pass.quantizer, projection, norm, layer.has_value()}, dtype);
    left.splits = splits;
    return left;
  }
#endif
  if (projection.rank > 0) run(queue, GroupPass{pass.x, pass.rows, {}, projection}, dtype);
  if (!sums_later) std::swap(pass.rank_sum, left);
  run(queue, pass, dtype);
  return left;
}

int launchable_rows(std::int64_t rows) {
  constexpr std::int64_t kMostRows = std::int64_t{1} << 24;
  if (rows > kMostRows) fail("x: expected at most ", kMostRows, " rows in one call on a GPU, found ", rows);
  return static_cast<int>(rows);
}

}  // namespace halfbyte::ops

namespace halfbyte::cuda {

using namespace ops;
using namespace act_quant;

void quantize_rows(const TensorView& x, const ActivationQuantizer& quantizer, const ActivationCodes& out,
                   Stream stream, Workspace workspace) {
  const Queue queue{x.device, stream};
  const int rows = launchable_rows(x.shape[0]);
  const std::int64_t width = x.shape[1] / (quantizer.glu ? 2 : 1);
  const auto memory =
      borrow_workspace(workspace, quantize_workspace_bytes(quantizer, rows), x.device, stream);
  Arena arena(memory.get(), x.device);
  SplitProjection divided(quantizer.down, rows, arena);
  divided.sum.sums = static_cast<float*>(out.low_rank.data);
  const RowPass pass{Matrix::of(x), rows, device_quantizer(quantizer, device_codes(out, width))};
  const RankSum left = launch_quantizer(queue, pass, divided, /*sums_later=*/false, x.dtype);
  if (left.rank > 0) run(queue, CodePass{.rows = rows, .rank_sum = left}, x.dtype);
}

std::size_t quantize_workspace_bytes(const ActivationQuantizer& quantizer, std::int64_t rows) {
  Arena counter;
  const SplitProjection divided(quantizer.down, rows, counter);
  return counter.used_bytes();
}

}  // namespace halfbyte::cuda
