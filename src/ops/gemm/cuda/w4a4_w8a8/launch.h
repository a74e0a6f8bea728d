// Turns a `ScaledCall` into launches.
#pragma once

#include "ops/gemm/cuda/w4a4_w8a8/choice.h"
#include "ops/gemm/cuda/w4a4_w8a8/kernels.h"

namespace halfbyte::ops {

/// A layer's arrays, as ops/gemm/cuda/w4a4_w8a8/pack.h describes them.
struct CudaScaledWeights {
  ScaledFormat format;
  Device device;
  const std::uint8_t* codes = nullptr;
  const std::uint16_t* scales = nullptr;
  const float* factors = nullptr;
  const cuda::ChannelAffine* affine = nullptr;
  const std::int32_t* zero_terms = nullptr;
  const std::uint16_t* up = nullptr;
  ActivationQuantizer quantizer;  ///< On the float route, only its shift, smooth and down count.
};

std::size_t call_workspace_bytes(const CudaScaledWeights& layer, std::int64_t rows, const Epilogue& epilogue);

void launch_call(const CudaScaledWeights& layer, const ScaledCall& call, ScaledKernel kernel);

}  // namespace halfbyte::ops
