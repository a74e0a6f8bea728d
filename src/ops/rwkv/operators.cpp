// The RWKV-7 operators that keep no weights.
#include <span>

#include "core/floats.h"
#include "core/runtime.h"
#include "cpu/kernels.h"
#include "ops/rwkv/checks.h"
#include "ops/rwkv/choice.h"
#include "ops/rwkv/elementwise.h"
#include "ops/tensor_checks.h"
#include "ops/workspace.h"

#if HALFBYTE_CUDA
#include "cuda/rwkv/kernels.h"
#include "ops/rwkv/cuda_products.h"
#endif

namespace halfbyte::rwkv {
namespace {

/// Throws if the device is a GPU that cannot be used.
bool on_cpu(Device device) {
  Runtime::of(device);
  return device.kind == DeviceKind::cpu;
}

}  // namespace

void layer_norm(const LayerNormCall& call) {
  check_call(call);
  if (call.out.shape[0] == 0) return;
  if (on_cpu(call.out.device)) return cpu::layer_norm(call, cpu::best_kernels().rwkv);
#if HALFBYTE_CUDA
  cuda::layer_norm(call);
#endif
}

void token_shift(const TokenShiftCall& call) {
  check_call(call);
  if (call.norm.x.shape[0] == 0) return;
  if (on_cpu(call.shift.device)) return cpu::token_shift(call, cpu::best_kernels().rwkv);
#if HALFBYTE_CUDA
  takes_one_token_kernel(call) ? cuda::shift_one_token(call) : cuda::token_shift(call);
#endif
}

void products(const ProductsCall& call) {
  check_call(call);
  const TensorView& x = call.products[0].x;
  if (x.shape[0] == 0) return;
  if (on_cpu(x.device)) return cpu::products(call, cpu::best_kernels().rwkv);
#if HALFBYTE_CUDA
  launch_products(call);
#endif
}

void update_state(const StateUpdateCall& call) {
  check_call(call);
  const std::int64_t rows = call.out.shape[0];
  const Device device = call.out.device;
  if (rows == 0) return;
  if (on_cpu(device)) return cpu::update_state(call, cpu::best_kernels().rwkv);
#if HALFBYTE_CUDA
  const int blocks = blocks_per_head(rows, call.batch.sequences, call.state.shape[1], gpu_info(device));
  if (takes_one_token_kernel(call)) return cuda::update_one_token(call);
  if (blocks == 1) return cuda::update_whole_heads(call);
  const std::size_t bytes = split_update_bytes(rows, call.out.shape[1]);
  cuda::update_divided_heads(call, blocks,
                             ops::borrow_workspace(call.workspace, bytes, device, call.stream).get());
#endif
}

std::size_t state_update_workspace_bytes(Device device, std::int64_t rows, std::int64_t channels) {
  if (rows < 0 || channels < kHeadSize) {
    fail("shape: expected at least 0 rows and ", kHeadSize, " channels, found [", rows, ", ", channels, "]");
  }
  if (on_cpu(device) || blocks_per_head(rows, 1, channels / kHeadSize, gpu_info(device)) == 1) return 0;
  return split_update_bytes(rows, channels);
}

void add(const TensorView& x, const TensorView& y, const TensorView& out, [[maybe_unused]] Stream stream) {
  check_addition(x, y, out);
  if (x.shape[0] == 0) return;
  if (on_cpu(x.device)) {
    for (std::int64_t row = 0; row < x.shape[0]; ++row) {
      for (std::int64_t i = 0; i < x.shape[1]; ++i) {
        store_float(out.data, out.dtype, row * out.strides[0] + i,
                    load_float(x.data, x.dtype, row * x.strides[0] + i) +
                        load_float(y.data, y.dtype, row * y.strides[0] + i));
      }
    }
    return;
  }
#if HALFBYTE_CUDA
  cuda::add(x, y, out, stream);
#endif
}

void advance(const TensorView& counters, std::int32_t amount, [[maybe_unused]] Stream stream) {
  ops::check_tensor("x", counters, {kAnySize}, DType::int32, counters.device);
  if (counters.shape[0] == 0) return;
  if (on_cpu(counters.device)) {
    for (auto& value : std::span(static_cast<std::uint32_t*>(counters.data), counters.shape[0]))
      value += amount;
    return;
  }
#if HALFBYTE_CUDA
  cuda::advance(counters, amount, stream);
#endif
}

}  // namespace halfbyte::rwkv
