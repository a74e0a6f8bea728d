// The RWKV-7 operators that keep no weights.
#include "core/check.h"
#include "core/runtime.h"
#include "cpu/kernels.h"
#include "ops/rwkv/checks.h"

namespace halfbyte::rwkv {
namespace {

const cpu::RwkvKernels& cpu_kernels(Device device) {
  if (device.kind != DeviceKind::cpu)
    fail<UnsupportedError>("RWKV-7 runs only on the CPU, not on ", to_string(device));
  return cpu::best_kernels().rwkv;
}

}  // namespace

void layer_norm(const LayerNormCall& call) {
  check_call(call);
  if (call.out.shape[0] > 0) cpu::layer_norm(call, cpu_kernels(call.out.device));
}

void token_shift(const TokenShiftCall& call) {
  check_call(call);
  if (call.norm.x.shape[0] > 0) cpu::token_shift(call, cpu_kernels(call.shift.device));
}

void products(const ProductsCall& call) {
  check_call(call);
  cpu::products(call, cpu_kernels(call.products[0].x.device));
}

void update_state(const StateUpdateCall& call) {
  check_call(call);
  if (call.out.shape[0] > 0) cpu::update_state(call, cpu_kernels(call.out.device));
}

std::size_t state_update_workspace_bytes(Device /*device*/, std::int64_t /*rows*/,
                                         std::int64_t /*channels*/) {
  return 0;
}

}  // namespace halfbyte::rwkv
