#include "ops/rwkv/channel_mix.h"

#include "core/runtime.h"
#include "cpu/kernels.h"
#include "layouts/matrix.h"
#include "ops/packed_linear.h"
#include "ops/rwkv/checks.h"
#include "ops/rwkv/input_rows.h"
#include "ops/tensor_checks.h"

namespace halfbyte::rwkv {

struct ChannelMix::Weights {
  Device device;
  PackedRows sparse;
};

namespace {

void check_cpu(Device device) {
  if (device.kind != DeviceKind::cpu)
    fail<UnsupportedError>("RWKV-7 runs only on the CPU, not on ", to_string(device));
}

}  // namespace

ChannelMix::ChannelMix(const TensorView& weight, DType /*gpu_dtype*/, const LinearOptions& options) {
  ops::check_tensor("weight", weight, {kAnySize, kAnySize}, weight.dtype, Device::cpu());
  ops::check_float("weight", weight);
  if (weight.elements() == 0 || std::max(weight.shape[0], weight.shape[1]) > layouts::kMaxSize) {
    fail("weight: expected sizes of 1 to ", layouts::kMaxSize, ", found shape ", shape_text(weight));
  }
  check_cpu(options.device);
  weights_ = std::make_shared<Weights>(
      Weights{options.device, pack_input_rows(weight, weight.dtype, options.device)});
}

ChannelMix::ChannelMix(const QuantizedMatrix& weight, const LinearOptions& options) {
  layouts::validate(weight);
  if (!weight.input_order.empty() || !weight.offsets.empty()) {
    fail<UnsupportedError>("weight: the channel mix takes neither an input order nor float offsets");
  }
  check_cpu(options.device);
  weights_ = std::make_shared<Weights>(Weights{options.device, pack_input_rows(weight, options.device)});
}

void ChannelMix::operator()(const ChannelMixCall& call) const {
  check_call(call, in_features(), out_features(), weights_->device);
  cpu::channel_mix(weights_->sparse.view, call, cpu::best_kernels().rwkv);
}

std::size_t ChannelMix::workspace_bytes(std::int64_t /*rows*/) const { return 0; }
std::string ChannelMix::kernel(std::int64_t /*rows*/) const {
  return concat(cpu::best_kernels().name, "_sparse");
}
std::size_t ChannelMix::bytes() const { return weights_->sparse.bytes; }
std::int64_t ChannelMix::in_features() const { return weights_->sparse.view.inputs; }
std::int64_t ChannelMix::out_features() const { return weights_->sparse.view.columns; }

}  // namespace halfbyte::rwkv

namespace halfbyte::ops {

LinearPlan plan_channel_mix(const WeightFormat& format, std::int64_t rows, const LinearOptions& options) {
  const LinearPlan dense = plan_linear(format, rows, options);
  return {rwkv::input_rows_bytes(format), dense.stored_bits, concat(cpu::best_kernels().name, "_sparse")};
}

}  // namespace halfbyte::ops
