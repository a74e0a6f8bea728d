#include "ops/act_quant/act_quant.h"
#include <cmath>
#include "core/check_number.h"
#include "weights/code_values.h"
#include "weights/matrix.h"

namespace halfbyte {
namespace ops {
namespace {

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

}  // namespace

void check_absent(std::string_view name, const TensorView& tensor, std::string_view when) {
  if (tensor) fail(name, ": expected no tensor ", when, ", found shape ", shape_text(tensor));
}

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

}  // namespace ops

void quantize_activations(const TensorView& x, const ActivationQuantizer& quantizer,
                          const ActivationCodes& out, Stream stream, Workspace workspace) {
  ops::check_quantize_call(x, quantizer, out);
  ops::check_workspace(workspace);
  if (x.shape[0] > 0) HALFBYTE_ON_DEVICE(x.device, quantize_rows(x, quantizer, out, stream, workspace));
}

std::size_t quantize_workspace_bytes(const ActivationQuantizer& quantizer, std::int64_t rows,
                                     std::int64_t width, Device device) {
  ops::check_quantizer(quantizer, width, quantizer.down.dtype, device);
  return HALFBYTE_ON_DEVICE(device, quantize_workspace_bytes(quantizer, ops::checked_rows(rows)));
}

}  // namespace halfbyte
