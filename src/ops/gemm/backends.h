// What each device provides to ops/gemm/linear.h. The arguments have been checked.
#pragma once

#include "ops/gemm/linear.h"

namespace halfbyte::ops {

struct LinearBackend {
  LinearPtr (*pack)(const QuantizedMatrix&, std::span<const float> bias, const LinearOptions&);
  LinearPtr (*pack_dense)(const TensorView&, std::span<const float> bias, DType gpu_dtype,
                          const LinearOptions&);
  LinearPtr (*random)(const WeightFormat&, std::uint64_t seed, const LinearOptions&);
  LinearPlan (*plan)(const WeightFormat&, std::int64_t rows, const LinearOptions&);
};

const LinearBackend& cpu_linear_backend();
const LinearBackend& cuda_linear_backend();  ///< Only in CUDA builds.

}  // namespace halfbyte::ops
