#include "ops/scaled/layer.h"

#include "core/runtime.h"
#include "ops/scaled/backends.h"
#include "ops/scaled/checks.h"
#include "ops/tensor_checks.h"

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
  Runtime::of(device);  // Throws if the GPU or the back end is missing.
#if HALFBYTE_CUDA
  if (device.kind == DeviceKind::cuda) return cuda_scaled_backend();
#endif
  return cpu_scaled_backend();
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

void quantize_activations(const TensorView& x, const ActivationQuantizer& quantizer,
                          const ActivationCodes& out, Stream stream, Workspace workspace) {
  ops::check_quantize_call(x, quantizer, out);
  ops::check_workspace(workspace);
  const ops::ScaledBackend& backend = ops::scaled_backend(x.device);
  if (x.shape[0] > 0) backend.quantize(x, quantizer, out, stream, workspace);
}

std::size_t quantize_workspace_bytes(const ActivationQuantizer& quantizer, std::int64_t rows,
                                     std::int64_t width, Device device) {
  ops::check_quantizer(quantizer, width, quantizer.down.dtype, device);
  return ops::scaled_backend(device).quantize_workspace_bytes(quantizer, ops::checked_rows(rows), width);
}

}  // namespace halfbyte
