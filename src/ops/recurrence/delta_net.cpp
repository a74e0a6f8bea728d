#include "ops/recurrence/delta_net.h"

#include "core/check_number.h"
#include "core/tensor_checks.h"

namespace halfbyte::ops {

void check_sizes(Device device, const DeltaNetSizes& sizes) {
  constexpr int kMaxHeads = 4096;
  check_range("key_heads", sizes.key_heads, 1, kMaxHeads);
  check_range("value_heads", sizes.value_heads, 1, kMaxHeads);
  if (sizes.value_heads % sizes.key_heads != 0)
    fail("value_heads: expected a multiple of the ", sizes.key_heads, " key heads, found ",
         sizes.value_heads);
  for (const auto& [name, size] : {std::pair{"key_size", sizes.key_size}, {"value_size", sizes.value_size}}) {
    check_range(name, size, 1, DeltaNetSizes::kMaxHeadSize);
    if (device.kind == DeviceKind::cuda && size != DeltaNetSizes::kGpuHeadSize)
      fail<UnsupportedError>(name, ": expected ", DeltaNetSizes::kGpuHeadSize, " on a GPU, found ", size);
  }
}

void delta_net(const DeltaNetCall& call) {
  const DeltaNetSizes& sizes = call.sizes;
  const Device device = call.x.device;
  check_sizes(device, sizes);
  check_tensor("x", call.x, {kAnySize, sizes.convolved_columns() + sizes.value_columns()}, call.x.dtype,
               device);
  check_activation_dtype("x", call.x, device);
  const std::int64_t rows = call.x.shape[0];
  check_tensor("rates", call.rates, {rows, std::int64_t{2} * sizes.value_heads}, call.x.dtype, device);
  check_tensor("out", call.out, {rows, sizes.value_columns()}, call.x.dtype, device);
  check_tensor("convolution", call.convolution,
               {std::int64_t{sizes.convolved_columns()} * DeltaNetSizes::kTaps}, DType::float32, device);
  check_tensor("decay_logs", call.decay_logs, {sizes.value_heads}, DType::float32, device);
  check_tensor("decay_biases", call.decay_biases, {sizes.value_heads}, DType::float32, device);
  check_tensor("norm_weight", call.norm_weight, {sizes.value_size}, DType::float32, device);
  check_matrix("state", call.state, {kAnySize, sizes.state_floats()}, DType::float32, device);
  rwkv::check_batch(call.batch, rows, call.state.shape[0], device);
  check_range("stepped", call.stepped, 0, call.batch.sequences);
  if (rows > 0) HALFBYTE_ON_DEVICE(device, delta_net(call));
}

}  // namespace halfbyte::ops
