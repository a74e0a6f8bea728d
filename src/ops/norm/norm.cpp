#include "ops/norm/norm.h"
#include "core/check_number.h"
#include "ops/operands.h"

namespace halfbyte::rwkv {
namespace {

using namespace ops;

void check_norm(const Norm& norm, std::int64_t out_rows, Operands& operands) {
  const std::int64_t width = norm.x.shape[1];
  operands.input("x", norm.x, {kAnySize, width});
  if (norm.residual) operands.input("residual", norm.residual, {norm.x.shape[0], width});
  operands.input("weight", norm.weight, {width});
  operands.input("bias", norm.bias, {width});
  if (norm.sum) operands.output("sum", norm.sum, {out_rows, width});
  check_not_negative("epsilon", norm.epsilon);
}

}  // namespace

void layer_norm(const LayerNormCall& call) {
  const TensorView& x = call.norm.x;
  check_extent("x", x);
  Operands operands(x.device);
  if (call.indices) check_indices(call.indices, x.shape[0], x.device);
  const std::int64_t rows = (call.indices ? call.indices : x).shape[0];
  check_norm(call.norm, rows, operands);
  operands.output("out", call.out, {rows, x.shape[1]});
  check_extent("out", call.out);
  operands.check_apart();
  if (rows > 0) HALFBYTE_ON_DEVICE(x.device, layer_norm(call));
}

void token_shift(const TokenShiftCall& call) {
  const TensorView& x = call.norm.x;
  check_extent("x", x);
  check_range("count", call.count, 1, kMaxMixes);
  Operands operands(x.device);
  check_norm(call.norm, x.shape[0], operands);
  operands.output("shift", call.shift, {kAnySize, x.shape[1]});
  for (int i = 0; i < call.count; ++i) {
    operands.input("mixes", call.mixes[i], {x.shape[1]});
    operands.output("outs", call.outs[i], {x.shape[0], x.shape[1]});
  }
  check_batch(call.batch, x.shape[0], call.shift.shape[0], x.device);
  operands.check_apart();
  if (x.shape[0] > 0) HALFBYTE_ON_DEVICE(x.device, token_shift(call));
}

}  // namespace halfbyte::rwkv
