#include <array>
#include <cmath>
#include <string_view>

#include "core/arithmetic.h"
#include "core/check_number.h"
#include "core/tensor_checks.h"
#include "ops/gemm/checks.h"
#include "weights/code_values.h"
#include "weights/matrix.h"

namespace halfbyte::ops {
namespace {

/// Returns the type that x has, or could have.
DType check_input(const ScaledCall& call, const ScaledFormat& format, Device device) {
  const bool any_dtype =
      device.kind == DeviceKind::cpu || (format.weights == CodeType::int8 && format.rank == 0);
  if (call.x || !call.codes.codes) {
    check_matrix("x", call.x, {kAnySize, format.in_features}, any_dtype ? call.x.dtype : format.dtype,
                 device);
    check_activation_dtype("x", call.x, device);
    check_absent("codes", call.codes.codes, "beside x");
    return call.x.dtype;
  }
  if (!format.takes_codes()) fail("x: expected floats on this layer's route, found codes");
  check_codes(kInputNames, call.codes, {format.input_type(), kAnySize, format.in_features, format.rank},
              device);
  return any_dtype && is_float(call.y.dtype) && call.y.dtype != DType::float32 ? call.y.dtype : format.dtype;
}

void check_linear_stages(const ScaledCall& call, const ScaledFormat& format, Device device) {
  if (call.ending == Ending::add || call.ending == Ending::gate) {
    check_matrix("other", call.other, {call.rows(), format.out_features}, call.y.dtype, device);
  } else {
    check_absent("other", call.other, "with this ending");
  }
  if (!call.norm_weight && call.ending == Ending::none) return;
  const bool plain = call.epilogue.nonlinearity == Nonlinearity::none && call.epilogue.stage.index() == 0;
  if (format.weights != CodeType::int8 || format.rank != 0 || !call.x || !plain) {
    fail<UnsupportedError>("a norm or an ending needs a W8A8 layer of rank 0, x, and an empty epilogue");
  }
  if (call.norm_weight)
    check_tensor("norm_weight", call.norm_weight, {format.in_features}, DType::float32, device);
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
  if (epilogue.nonlinearity == Nonlinearity::glu) {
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

void check_call(const ScaledCall& call, const ScaledFormat& format, Device device) {
  const DType dtype = check_input(call, format, device);
  if (!call.rank_scales.empty()) check_rank_scales(call.rank_scales, format.rank);
  check_epilogue_width(call.epilogue, format.out_features);
  if (call.ending == Ending::swiglu && format.out_features % 2 != 0) {
    fail("out_features: expected an even number for swiglu, found ", format.out_features);
  }
  const auto* requantization = std::get_if<Requantization>(&call.epilogue.stage);
  if (call.y || requantization == nullptr) {
    check_matrix("y", call.y, {call.rows(), output_columns(format.out_features, call.epilogue, call.ending)},
                 call.y.dtype == DType::float32 ? DType::float32 : dtype, device);
  }
  check_linear_stages(call, format, device);
  check_workspace(call.workspace);

  Footprints memory;
  if (call.x) {
    memory.read("x", call.x);
  } else {
    memory.read("codes", call.codes.codes);
    memory.read("scales", call.codes.scales);
    memory.read("low_rank", call.codes.low_rank);
  }
  if (call.other.data != call.y.data || call.other.strides[0] != call.y.strides[0])
    memory.read("other", call.other);
  const CodeShape z{.rows = call.rows(), .width = format.out_features};
  if (requantization != nullptr) check_stage(*requantization, z, dtype, device, memory);
  if (const auto* stage = std::get_if<RotatedHeads>(&call.epilogue.stage))
    check_stage(*stage, z, device, memory);
  if (const auto* stage = std::get_if<LinearAttention>(&call.epilogue.stage))
    check_stage(*stage, z, device, memory);
  memory.write("y", call.y);
}

}  // namespace halfbyte::ops
