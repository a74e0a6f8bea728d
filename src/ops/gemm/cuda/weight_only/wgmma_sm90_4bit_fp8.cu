// Each format has its own translation unit, so that they compile in parallel.
#include "ops/gemm/cuda/weight_only/wgmma_sm90.cuh"

namespace halfbyte::cuda {

void launch_4bit_fp8_wgmma(const Queue& queue, const Gemm& gemm, const KernelConfig& config) {
  if (gemm.layout.float_codes)
    return launch_wgmma_as<4, Codes::floats, WgmmaForm::fp8, kFp8OperandTiles>(queue, gemm, config);
  launch_wgmma_as<4, Codes::integers, WgmmaForm::fp8, kFp8OperandTiles>(queue, gemm, config);
}

}  // namespace halfbyte::cuda
