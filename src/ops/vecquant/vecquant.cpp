#include "ops/vecquant/vecquant.h"

#include <algorithm>
#include <span>

#include "core/runtime.h"
#include "core/tensor_checks.h"

namespace halfbyte {
namespace ops {
namespace {

TensorView as_one_row(const TensorView& tensor) {
  return {tensor.data, tensor.dtype, {1, tensor.elements()}, tensor.device};
}

/// `tensor` has the leading axes of `x` and then `last`, and lies contiguously on the same device.
void check_batched(std::string_view name, const TensorView& tensor, const TensorView& x, Shape last) {
  std::array<std::int64_t, TensorView::kMaxRank> shape = x.shape;
  std::ranges::copy(last, shape.begin() + x.rank - 2);
  const auto expected = std::span(shape).first(x.rank - 2 + last.size());
  if (!std::ranges::equal(expected, std::span(tensor.shape).first(tensor.rank))) {
    fail(name, ": expected shape ", shape_text(TensorView(nullptr, tensor.dtype, expected)), ", found ",
         shape_text(tensor));
  }
  check_contiguous(name, tensor);
  check_tensor(name, as_one_row(tensor), {1, kAnySize}, tensor.dtype, x.device);
}

std::int64_t size_from_end(const TensorView& tensor, int place) {
  return tensor.rank >= place ? tensor.shape[tensor.rank - place] : 0;
}

CodeLayout checked_layout(const CodedMatrices& weights, const TensorView& x, const VecquantCall& call) {
  if (weights.bits != 8 && weights.bits != 4) fail("bits: expected 8 or 4, found ", weights.bits);
  check_dtype("codes", weights.codes, {DType::uint8, DType::int32});
  const int element_bytes = size_of(weights.codes.dtype);
  const int fields = 8 * element_bytes / weights.bits;
  const int depth = weights.packed_along == PackedAlong::k ? fields : 1;
  const std::int64_t stored_rows = ceil_div(call.inputs, depth);
  const std::int64_t elements = ceil_div(call.columns, fields / depth);
  check_batched("codes", weights.codes, x, {stored_rows, elements});
  return {weights.bits, depth, stored_rows, elements * element_bytes};
}

ParameterTable checked_table(std::string_view name, const TensorView& table, int field_bits,
                             const TensorView& x, const VecquantCall& call) {
  const int fields = field_bits == 0 ? 1 : 32 / field_bits;
  const std::int64_t elements =
      ceil_div(call.scales_per == ScalesPer::row ? call.inputs : call.columns, fields);
  if (call.scales_per == ScalesPer::group) {
    check_batched(name, table, x, {call.groups, elements});
  } else {
    check_batched(name, table, x, {elements});
  }
  return {table.data, table.dtype, field_bits, elements * fields};
}

/// Returns the number of groups.
std::int64_t checked_groups(const CodedMatrices& weights, const TensorView& x, std::int64_t inputs) {
  if (weights.scales_per != ScalesPer::group) {
    if (weights.g_idx) fail("g_idx: expected none without groups, found shape ", shape_text(weights.g_idx));
    return 1;
  }
  const std::int64_t groups = size_from_end(weights.scales, 2);
  if (weights.scales.rank != x.rank || (groups == 0 && inputs > 0)) {
    fail("scales: expected ", x.rank, " axes and at least one group, found shape ",
         shape_text(weights.scales));
  }
  check_tensor("g_idx", weights.g_idx, {inputs}, DType::int32, x.device);
  if (x.device.kind == DeviceKind::cpu) {
    for (const auto group : std::span(static_cast<const std::int32_t*>(weights.g_idx.data), inputs)) {
      if (group < 0 || group >= groups) fail("g_idx: expected 0 to ", groups - 1, ", found ", group);
    }
  }
  return groups;
}

}  // namespace

VecquantCall checked_vecquant(const TensorView& x, const CodedMatrices& weights, const TensorView& out,
                              bool accumulate) {
  if (x.rank < 2) fail("x: expected 2 to 4 axes, found shape ", shape_text(x));
  VecquantCall call{.batch = 1,
                    .rows = size_from_end(x, 2),
                    .inputs = size_from_end(x, 1),
                    .columns = size_from_end(out, 1),
                    .x = x.data,
                    .out = out.data,
                    .x_dtype = x.dtype,
                    .out_dtype = out.dtype,
                    .accumulate = accumulate,
                    .codes = static_cast<const std::uint8_t*>(weights.codes.data),
                    .scales_per = weights.scales_per,
                    .zero_offset = static_cast<float>(weights.zero_offset),
                    .g_idx = static_cast<const std::int32_t*>(weights.g_idx.data)};
  for (int axis = 0; axis < x.rank - 2; ++axis) call.batch *= x.shape[axis];
  check_float("x", x);
  check_batched("x", x, x, {call.rows, call.inputs});
  check_float("out", out);
  check_batched("out", out, x, {call.rows, call.columns});
  call.layout = checked_layout(weights, x, call);
  call.groups = checked_groups(weights, x, call.inputs);

  check_float("scales", weights.scales);
  call.scales = checked_table("scales", weights.scales, 0, x, call);
  if (weights.packed_zeros) check_dtype("zeros", weights.zeros, {DType::int32});
  check_dtype("zeros", weights.zeros, {DType::float32, DType::float16, DType::bfloat16, DType::int32});
  call.zeros = checked_table("zeros", weights.zeros, weights.packed_zeros ? weights.bits : 0, x, call);

  const auto check_apart = [&](std::string_view name, const TensorView& input) {
    if (input) check_disjoint("out", as_one_row(out), name, as_one_row(input));
  };
  check_apart("x", x);
  check_apart("codes", weights.codes);
  check_apart("scales", weights.scales);
  check_apart("zeros", weights.zeros);
  check_apart("g_idx", weights.g_idx);
  return call;
}

}  // namespace ops

void quantized_matmul(const TensorView& x, const CodedMatrices& weights, const TensorView& out,
                      const MatmulOptions& options) {
  const VecquantCall call = ops::checked_vecquant(x, weights, out, options.accumulate);
  Runtime& runtime = Runtime::of(x.device);
  if (out.elements() == 0) return;
  if (call.inputs == 0) {
    if (!call.accumulate) runtime.fill(out.data, 0, out.elements() * size_of(out.dtype), options.stream);
  } else {
    HALFBYTE_ON_DEVICE(x.device, vecquant(call, x.device, options.stream));
  }
}

}  // namespace halfbyte
