// Each format has its own translation unit, so that they compile in parallel.
#include "ops/gemm/cuda/weight_only/wgmma_sm90.cuh"

namespace halfbyte::cuda {

void launch_e4m3_wgmma(const Queue& queue, const Gemm& gemm, const KernelConfig& config) {
  launch_wgmma_for<8, Codes::floats>(queue, gemm, config);
}

}  // namespace halfbyte::cuda
