// What each device provides to ops/scaled/layer.h and halfbyte/activation_codes.h. The arguments have been
// checked, and calls have at least one row.
#pragma once

#include "ops/packed_linear.h"
#include "ops/scaled/layer.h"

namespace halfbyte::ops {

struct ScaledBackend {
  /// Throws an UnsupportedError for a route that the device lacks.
  ScaledPtr (*pack)(const SvdqWeights&, const ScaledFormat&, const LinearOptions&);

  void (*quantize)(const TensorView& x, const ActivationQuantizer&, const ActivationCodes& out, Stream,
                   Workspace);
  std::size_t (*quantize_workspace_bytes)(const ActivationQuantizer&, std::int64_t rows, std::int64_t width);

  /// What a W8A8 layer of rank 0 would take and run, without making it.
  LinearPlan (*plan)(const ScaledFormat&, std::int64_t rows, const LinearOptions&);
};

/// Throws if the device cannot be used.
const ScaledBackend& scaled_backend(Device device);

const ScaledBackend& cpu_scaled_backend();
const ScaledBackend& cuda_scaled_backend();  ///< Only in CUDA builds.

}  // namespace halfbyte::ops
