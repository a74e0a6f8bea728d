#include "ops/recurrence/recurrence.h"
#include "core/check_number.h"
#include "ops/operands.h"

namespace halfbyte::rwkv {
namespace {

using namespace ops;

void check_aligned(std::string_view name, const TensorView& matrix) {
  const auto address = reinterpret_cast<std::uintptr_t>(matrix.data);
  const std::int64_t pitch = matrix.shape[0] > 1 ? matrix.strides[0] * size_of(matrix.dtype) : 0;
  if (address % 16 != 0 || pitch % 16 != 0) {
    fail(name, ": expected an address and a row stride that are multiples of 16 bytes, found remainders of ",
         address % 16, " and ", pitch % 16);
  }
}

void check_state(const StateUpdateCall& call, std::int64_t heads, Operands& operands) {
  check_shape("state", call.state, {kAnySize, heads, kHeadSize, kHeadSize});
  check_dtype("state", call.state, {DType::float32, DType::float16});
  const std::int64_t slots = call.state.shape[0];
  if (slots > 0) check_contiguous("state", call.state.slice(0, 0, 1));
  TensorView flat(call.state.data, call.state.dtype, {slots, heads * kHeadStateSize}, call.state.device);
  flat.strides[0] = call.state.strides[0];
  operands.output("state", flat, {slots, kAnySize});
  if (operands.on_gpu()) check_aligned("state", flat);
  if (!call.initial_state) return;
  check_tensor("initial_state", call.initial_state, {heads, kHeadSize, kHeadSize}, DType::float32,
               operands.device());
  operands.input("initial_state",
                 {call.initial_state.data, DType::float32, {heads * kHeadStateSize}, operands.device()},
                 {kAnySize});
}

}  // namespace

void update_state(const StateUpdateCall& call) {
  check_extent("receptance", call.receptance);
  const std::int64_t rows = call.receptance.shape[0];
  const std::int64_t width = call.receptance.shape[1];
  if (width % kHeadSize != 0)
    fail("receptance: expected whole heads of ", kHeadSize, ", found ", width, " channels");
  Operands operands(call.receptance.device);
  check_activation_dtype("receptance", call.receptance, operands.device());
  using Named = std::pair<std::string_view, const TensorView&>;
  for (const auto& [name, tensor] :
       {Named{"receptance", call.receptance}, Named{"decay", call.decay}, Named{"key", call.key},
        Named{"value", call.value}, Named{"rate", call.rate}, Named{"gate", call.gate},
        Named{"out", call.out}}) {
    if (&tensor == &call.out) {
      operands.output(name, tensor, {rows, width});
    } else {
      operands.input(name, tensor, {rows, width});
    }
    if (!operands.on_gpu()) continue;
    check_dtype(name, tensor, {call.receptance.dtype});
    check_aligned(name, tensor);
  }
  for (const auto& [name, tensor] :
       {Named{"w0", call.w0}, Named{"a0", call.a0}, Named{"k_k", call.k_k}, Named{"k_a", call.k_a},
        Named{"r_k", call.r_k}, Named{"norm_weight", call.norm_weight}, Named{"norm_bias", call.norm_bias}}) {
    operands.input(name, tensor, {width});
    check_dtype(name, tensor, {DType::float32});
  }
  check_not_negative("epsilon", call.epsilon);
  check_state(call, width / kHeadSize, operands);
  check_batch(call.batch, rows, call.state.shape[0], operands.device());
  check_workspace(call.workspace);
  operands.check_apart();
  if (rows > 0) HALFBYTE_ON_DEVICE(operands.device(), update_state(call));
}

std::size_t state_update_workspace_bytes(Device device, std::int64_t rows, std::int64_t channels) {
  if (rows < 0 || channels < kHeadSize) {
    fail("shape: expected at least 0 rows and ", kHeadSize, " channels, found [", rows, ", ", channels, "]");
  }
  return HALFBYTE_ON_DEVICE(device, state_update_workspace_bytes(device, rows, channels));
}

}  // namespace halfbyte::rwkv
