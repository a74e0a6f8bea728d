// Turns a `GemmCall` into launches.
#pragma once

#include "ops/gemm/cuda/w4a4_w8a8/choice.h"
#include "ops/gemm/cuda/w4a4_w8a8/kernels.h"

namespace halfbyte::ops {

/// A layer's arrays, as ops/gemm/cuda/w4a4_w8a8/pack.h describes them.
struct CudaSvdqWeights {
  LinearFormat format;
  Device device;
  const std::uint8_t* codes = nullptr;
  const std::uint16_t* scales = nullptr;
  const float* factors = nullptr;
  const cuda::ChannelAffine* affine = nullptr;
  const std::int32_t* zero_terms = nullptr;
  const std::uint16_t* up = nullptr;
  ActivationQuantizer quantizer;  ///< On the float compute type, only its shift, smooth and down count.
};

std::size_t call_workspace_bytes(const CudaSvdqWeights& layer, std::int64_t rows, const GemmCall& like);

void launch_call(const CudaSvdqWeights& layer, const GemmCall& call, SvdqKernel kernel);

}  // namespace halfbyte::ops
