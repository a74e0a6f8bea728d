// What each device provides to ops/gemm/scaled_layer.h and halfbyte/activation_codes.h. The arguments have
// been checked, and calls have at least one row.
#pragma once

#include "ops/gemm/linear.h"
#include "ops/gemm/scaled_layer.h"

namespace halfbyte::ops {

struct ScaledBackend {
  /// Throws an UnsupportedError for a route that the device lacks.
  ScaledPtr (*pack)(const SvdqWeights&, const ScaledFormat&, const LinearOptions&);

  /// What a W8A8 layer of rank 0 would take and run, without making it.
  LinearPlan (*plan)(const ScaledFormat&, std::int64_t rows, const LinearOptions&);
};

/// Throws if the device cannot be used.
const ScaledBackend& scaled_backend(Device device);

const ScaledBackend& cpu_scaled_backend();
const ScaledBackend& cuda_scaled_backend();  ///< Only in CUDA builds.

}  // namespace halfbyte::ops
