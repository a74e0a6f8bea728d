#include "ops/gemm/scaled_layer.h"

#include "core/runtime.h"
#include "core/tensor_checks.h"
#include "ops/gemm/checks.h"
#include "ops/gemm/scaled_backends.h"

namespace halfbyte {
namespace ops {
namespace {

Activations route_for(const SvdqWeights& weights, const LinearOptions& options) {
  const Activations asked = options.activations;
  if (weights.residual.int8_inputs) {
    if (asked == Activations::fp8 || asked == Activations::int4) {
      fail<UnsupportedError>("activations: the fp8 and int4 routes need 4-bit weights, not W8A8");
    }
    if (asked != Activations::floating) return Activations::int8;
    if (options.device.kind == DeviceKind::cpu) return asked;
    fail<UnsupportedError>("activations: on a GPU, only Linear runs W8A8 weights on floats");
  }
  if (options.device.kind == DeviceKind::cpu)
    return asked == Activations::automatic ? Activations::int8 : asked;
  if (asked == Activations::int8) {
    fail<UnsupportedError>("activations: with 4-bit weights, int8 runs only on the CPU, not on ",
                           to_string(options.device));
  }
  if (asked != Activations::automatic) return asked;
  return gpu_info(options.device).hopper_kernels ? Activations::fp8 : Activations::int4;
}

}  // namespace

const ScaledBackend& scaled_backend(Device device) {
  return HALFBYTE_CPU_OR_CUDA(device, cpu_scaled_backend(), cuda_scaled_backend());
}

void ScaledLayer::run(const ScaledCall& call, const std::string& kernel) const {
  check_call(call, format_, options_.device);
  if (call.rows() > 0) run_checked(call, kernel.empty() ? options_.kernel : kernel);
}

ScaledPtr ScaledLayer::with_low_rank(const LowRank& low_rank) const {
  check_low_rank(low_rank, format_);
  return with_low_rank_checked(low_rank);
}

ScaledPtr pack_scaled(const SvdqWeights& weights, const LinearOptions& options) {
  check_weights(weights);
  const ScaledFormat format = scaled_format(weights, route_for(weights, options));
  return scaled_backend(options.device).pack(weights, format, options);
}

}  // namespace ops

}  // namespace halfbyte
