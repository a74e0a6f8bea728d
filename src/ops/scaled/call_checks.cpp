#include <array>
#include <cmath>
#include <string_view>

#include "core/arithmetic.h"
#include "core/check_number.h"
#include "core/code_values.h"
#include "layouts/matrix.h"
#include "ops/scaled/checks.h"
#include "ops/tensor_checks.h"

namespace halfbyte::ops {
namespace {

/// The tensors of a call, inputs first. Each output must lie apart from all that came before it.
class Footprints {
 public:
  void read(std::string_view name, const TensorView& tensor) {
    if (tensor) seen_.at(count_++) = {name, as_matrix(tensor)};
  }

  void read(const ActivationQuantizer& quantizer) {
    read("smooth", quantizer.smooth);
    read("down", quantizer.down);
  }

  void write(std::string_view name, const TensorView& tensor) {
    for (int i = 0; tensor && i < count_; ++i)
      check_disjoint(name, as_matrix(tensor), seen_[i].name, seen_[i].matrix);
    read(name, tensor);
  }

  void write(const ActivationCodes& out) {
    write("out.codes", out.codes);
    write("out.scales", out.scales);
    write("out.low_rank", out.low_rank);
  }

 private:
  /// Tensors of other ranks are contiguous.
  static TensorView as_matrix(const TensorView& tensor) {
    return tensor.rank == 2 ? tensor : TensorView(tensor.data, tensor.dtype, {1, tensor.elements()});
  }

  struct Named {
    std::string_view name;
    TensorView matrix;
  };
  std::array<Named, 9> seen_;
  int count_ = 0;
};

void check_absent(std::string_view name, const TensorView& tensor, std::string_view when) {
  if (tensor) fail(name, ": expected no tensor ", when, ", found shape ", shape_text(tensor));
}

struct CodeNames {
  std::string_view type, codes, scales, low_rank;
};
constexpr CodeNames kInputNames{"type", "codes", "scales", "low_rank"};
constexpr CodeNames kOutputNames{"out.type", "out.codes", "out.scales", "out.low_rank"};

struct CodeShape {
  CodeType type;
  std::int64_t rows, width, rank;
};

void check_codes(const CodeNames& names, const ActivationCodes& codes, const CodeShape& shape,
                 Device device) {
  const auto [type, rows, width, rank] = shape;
  if (codes.type != type)
    fail(names.type, ": expected ", name_of(type), " codes, found ", name_of(codes.type));
  check_tensor(names.codes, codes.codes, {rows, code_bytes_of(type, width)}, DType::uint8, device);
  const std::int64_t found = codes.codes.shape[0];
  check_tensor(names.scales, codes.scales, {found, groups_of(type, width)}, DType::float32, device);
  if (rank > 0) {
    check_tensor(names.low_rank, codes.low_rank, {found, rank}, DType::float32, device);
  } else {
    check_absent(names.low_rank, codes.low_rank, "at rank 0");
  }
}

void check_quantizer_options(const ActivationQuantizer& quantizer) {
  if (!is_float(quantizer.dtype)) fail("dtype: expected a float type, found ", to_string(quantizer.dtype));
  if (!std::isfinite(quantizer.shift)) fail("shift: expected a finite value, found ", quantizer.shift);
  layouts::validate(quantizer.int8);
  const char* type = name_of(quantizer.type);
  const bool int8 = quantizer.type == CodeType::int8;
  if (!int8 && quantizer.int8 != Int8Inputs{})
    fail("int8: expected int8 codes for these options, found ", type);
  if (!int8 && quantizer.glu) fail("glu: expected int8 codes, found ", type);
  if (quantizer.glu) check_absent("down", quantizer.down, "with a GLU");
  if (!quantizer.by_reciprocal) return;
  if (!int8 && quantizer.type != CodeType::int4)
    fail("by_reciprocal: expected int4 or int8 codes, found ", type);
  if (quantizer.int8.scale != 0) fail("by_reciprocal: expected no fixed scale, found ", quantizer.int8.scale);
}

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

void check_quantizer(const ActivationQuantizer& quantizer, std::int64_t width, DType dtype, Device device) {
  check_quantizer_options(quantizer);
  check_range("width", width, 1, layouts::kMaxSize);
  if (quantizer.smooth) check_tensor("smooth", quantizer.smooth, {width}, DType::float32, device);
  const TensorView& down = quantizer.down;
  if (!down) return;
  check_matrix("down", down, {kAnySize, width}, device.kind == DeviceKind::cpu ? down.dtype : dtype, device);
  check_activation_dtype("down", down, device);
  if (down.shape[0] < 1 || down.shape[0] > LowRank::kMaxRank) {
    fail("down: expected 1 to ", LowRank::kMaxRank, " rows, found ", down.shape[0]);
  }
}

void check_quantize_call(const TensorView& x, const ActivationQuantizer& quantizer,
                         const ActivationCodes& out) {
  check_matrix("x", x, {kAnySize, kAnySize}, x.dtype, x.device);
  check_activation_dtype("x", x, x.device);
  if (quantizer.glu && x.shape[1] % 2 != 0)
    fail("x: expected an even width for a GLU, found shape ", shape_text(x));
  const std::int64_t width = x.shape[1] / (quantizer.glu ? 2 : 1);
  check_quantizer(quantizer, width, x.dtype, x.device);
  check_codes(kOutputNames, out, {quantizer.type, x.shape[0], width, quantizer.down.shape[0]}, x.device);
  Footprints memory;
  memory.read("x", x);
  memory.read(quantizer);
  memory.write(out);
}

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
