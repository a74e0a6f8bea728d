#include <algorithm>

#include "core/arithmetic.h"
#include "core/check_number.h"
#include "core/floats.h"
#include "core/tensor_checks.h"
#include "ops/gemm/checks.h"

namespace halfbyte::ops {
namespace {

/// Returns the type that x has, or could have.
DType check_input(const GemmCall& call, const LinearFormat& format, Device device) {
  const bool any_dtype = device.kind == DeviceKind::cpu ||
                         (format.weight_only() ? !format.dense() : format.int8_inputs && format.rank == 0);
  const DType fixed = format.weight_only() ? format.dense_dtype() : format.dtype;
  if (call.x || !call.codes.codes) {
    check_matrix("x", call.x, {kAnySize, format.in_features}, any_dtype ? call.x.dtype : fixed, device);
    check_activation_dtype("x", call.x, device);
    check_absent("codes", call.codes.codes, "beside x");
    return call.x.dtype;
  }
  if (!format.takes_codes()) fail("x: expected floats for this layer's compute type, found codes");
  check_codes(kInputNames, call.codes, {format.input_type(), kAnySize, format.in_features, format.rank},
              device);
  return any_dtype && is_float(call.y.dtype) && call.y.dtype != DType::float32 ? call.y.dtype : format.dtype;
}

/// Refuses what the layer's kernels lack, as `Epilogue` lists it.
void check_supported(const GemmCall& call, const LinearFormat& format) {
  const Epilogue& epilogue = call.epilogue;
  const int joins = (epilogue.nonlinearity == Nonlinearity::swiglu ? 1 : 0) + (epilogue.gate ? 1 : 0) +
                    (epilogue.residual ? 1 : 0);
  if (joins > 1) fail<UnsupportedError>("epilogue: a call has at most one of swiglu, a gate and a residual");
  if (call.adaptive_norm.scale && (format.weight_only() || !call.x || call.norm_weight))
    fail<UnsupportedError>("an adaptive norm needs an SVDQuant or W8A8 layer, x, and no other norm");
  if (format.weight_only()) {
    if (has_svdq_stage(epilogue))
      fail<UnsupportedError>("epilogue: a weight-only layer has no stage, and no nonlinearity but swiglu");
    return;
  }
  if (epilogue.row_scales || epilogue.nonlinearity == Nonlinearity::tanh ||
      epilogue.nonlinearity == Nonlinearity::sigmoid) {
    fail<UnsupportedError>("epilogue: SVDQuant and W8A8 layers have no row scales, tanh or sigmoid");
  }
  if (epilogue.residual_gate &&
      (!epilogue.residual || epilogue.nonlinearity != Nonlinearity::none || epilogue.stage.index() != 0)) {
    fail<UnsupportedError>("epilogue: a residual_gate needs a residual, and no nonlinearity or stage");
  }
  if ((call.norm_weight || (joins > 0 && !epilogue.residual_gate)) &&
      (!format.int8_inputs || format.rank != 0 || !call.x || has_svdq_stage(epilogue))) {
    fail<UnsupportedError>(
        "a norm, swiglu, a gate or a residual needs a W8A8 layer of rank 0, x, and no other epilogue");
  }
}

/// A matrix with one row for each batch item of `rows`.
void check_item_rows(std::string_view name, const TensorView& items, const TensorView& rows) {
  check_matrix(name, items, {kAnySize, rows.shape[1]}, rows.dtype, rows.device);
  if (rows.shape[0] > 0 && (items.shape[0] == 0 || rows.shape[0] % items.shape[0] != 0))
    fail(name, ": expected a batch that divides the ", rows.shape[0], " rows, found shape ",
         shape_text(items));
}

void check_adaptive_norm(const AdaptiveNorm& norm, const TensorView& x, Footprints& memory) {
  if (!norm.scale) return check_absent("shift", norm.shift, "without a scale");
  check_item_rows("scale", norm.scale, x);
  check_matrix("shift", norm.shift, {norm.scale.shape[0], x.shape[1]}, x.dtype, x.device);
  check_not_negative("epsilon", norm.epsilon);
  memory.read("scale", norm.scale);
  memory.read("shift", norm.shift);
}

void check_row_starts(const GemmCall& call, const LinearFormat& format, Device device) {
  const int matrices = format.matrices;
  if (!format.grouped()) return check_absent("row_starts", call.row_starts, "in a layer of one matrix");
  check_tensor("row_starts", call.row_starts, {matrices + 1}, DType::int32, device);
  if (device.kind != DeviceKind::cpu) return;
  const std::span starts(static_cast<const std::int32_t*>(call.row_starts.data), matrices + 1);
  if (starts.front() < 0 || starts.back() > call.rows() || !std::ranges::is_sorted(starts)) {
    fail("row_starts: expected values that rise within 0 to ", call.rows(), ", found others from ",
         starts.front(), " to ", starts.back());
  }
}

void check_stage(const Requantization& stage, const CodeShape& z, DType dtype, Device device,
                 Footprints& memory) {
  const ActivationQuantizer& quantizer = stage.quantizer;
  if (quantizer.glu) fail("glu: expected false in a requantization, found true");
  if (device.kind == DeviceKind::cuda && quantizer.dtype != dtype) {
    fail("dtype: expected a requantization in ", to_string(dtype), ", found ", to_string(quantizer.dtype));
  }
  check_quantizer(quantizer, z.width, dtype, device);
  check_codes(kOutputNames, stage.out, {quantizer.type, z.rows, z.width, quantizer.down.shape[0]}, device);
  memory.read(quantizer);
  memory.write(stage.out);
}

void check_stage(const RotatedHeads& stage, const CodeShape& z, Device device, Footprints& memory) {
  constexpr int kSize = RotatedHeads::kHeadSize;
  check_tensor("query_norm_weight", stage.query_norm_weight, {kSize}, DType::float32, device);
  check_tensor("key_norm_weight", stage.key_norm_weight, {kSize}, DType::float32, device);
  check_not_negative("epsilon", stage.epsilon);
  check_tensor("rotary", stage.rotary, {kAnySize, kSize / 2, 2}, DType::float32, device);
  const std::int64_t period = stage.rotary.shape[0];
  if (z.rows > 0 && (period == 0 || z.rows % period != 0)) {
    fail("rotary: expected a length that divides the ", z.rows, " rows, found shape ",
         shape_text(stage.rotary));
  }
  if (stage.pool) {
    check_tensor("pool", stage.pool, {ceil_div(z.rows, RotatedHeads::kPoolRows), z.width / 3 * 2},
                 DType::float32, device);
  }
  memory.read("query_norm_weight", stage.query_norm_weight);
  memory.read("key_norm_weight", stage.key_norm_weight);
  memory.read("rotary", stage.rotary);
  memory.write("pool", stage.pool);
}

void check_stage(const LinearAttention& stage, const CodeShape& z, Device device, Footprints& memory) {
  constexpr int kSize = LinearAttention::kHeadSize;
  if (z.rows % stage.tokens != 0)
    fail("tokens: expected a divisor of the ", z.rows, " rows, found ", stage.tokens);
  check_not_negative("epsilon", stage.epsilon);
  if (stage.sums) {
    check_tensor("sums", stage.sums, {z.rows / stage.tokens, z.width / 3 / kSize, kSize + 1, kSize},
                 DType::float32, device);
  }
  memory.write("sums", stage.sums);
}

}  // namespace

void check_epilogue_width(const Epilogue& epilogue, std::int64_t outputs) {
  const auto require = [outputs](int multiple, const char* purpose) {
    if (outputs % multiple != 0)
      fail("out_features: expected a multiple of ", multiple, " for ", purpose, ", found ", outputs);
  };
  if (is_gated(epilogue.nonlinearity)) {
    if (epilogue.stage.index() != 0) fail("epilogue: expected no stage after a GLU, found one");
    require(2, "a GLU");
  }
  if (std::holds_alternative<RotatedHeads>(epilogue.stage))
    require(3 * RotatedHeads::kHeadSize, "rotated heads");
  if (const auto* stage = std::get_if<LinearAttention>(&epilogue.stage)) {
    require(3 * LinearAttention::kHeadSize, "linear attention");
    if (stage->tokens < 1) fail("tokens: expected at least 1, found ", stage->tokens);
  }
}

void check_call(const GemmCall& call, const LinearFormat& format, Device device) {
  const DType dtype = check_input(call, format, device);
  if (!call.rank_scales.empty()) check_rank_scales(call.rank_scales, format.rank);
  check_epilogue_width(call.epilogue, format.out_features);
  check_supported(call, format);
  check_row_starts(call, format, device);
  const auto* requantization = std::get_if<Requantization>(&call.epilogue.stage);
  if (call.y || requantization == nullptr) {
    check_matrix("y", call.y, {call.rows(), output_columns(format.out_features, call.epilogue)},
                 call.y.dtype == DType::float32 ? DType::float32 : dtype, device);
  }
  const TensorView& operand = epilogue_operand(call.epilogue);
  const char* operand_name = call.epilogue.gate ? "gate" : "residual";
  if (operand) check_matrix(operand_name, operand, {call.rows(), format.out_features}, call.y.dtype, device);
  if (call.epilogue.residual_gate) check_item_rows("residual_gate", call.epilogue.residual_gate, call.y);
  if (call.norm_weight)
    check_tensor("norm_weight", call.norm_weight, {format.in_features}, DType::float32, device);
  if (call.epilogue.row_scales)
    check_tensor("row_scales", call.epilogue.row_scales, {call.rows()}, DType::float32, device);
  check_workspace(call.workspace);

  Footprints memory;
  if (call.x) {
    memory.read("x", call.x);
  } else {
    memory.read("codes", call.codes.codes);
    memory.read("scales", call.codes.scales);
    memory.read("low_rank", call.codes.low_rank);
  }
  if (operand.data != call.y.data || operand.strides[0] != call.y.strides[0])
    memory.read(operand_name, operand);
  memory.read("residual_gate", call.epilogue.residual_gate);
  check_adaptive_norm(call.adaptive_norm, call.x, memory);
  memory.read("norm_weight", call.norm_weight);
  memory.read("row_scales", call.epilogue.row_scales);
  memory.read("row_starts", call.row_starts);
  const CodeShape z{.rows = call.rows(), .width = format.out_features};
  if (requantization != nullptr) check_stage(*requantization, z, dtype, device, memory);
  if (const auto* stage = std::get_if<RotatedHeads>(&call.epilogue.stage))
    check_stage(*stage, z, device, memory);
  if (const auto* stage = std::get_if<LinearAttention>(&call.epilogue.stage))
    check_stage(*stage, z, device, memory);
  memory.write("y", call.y);
}

}  // namespace halfbyte::ops
