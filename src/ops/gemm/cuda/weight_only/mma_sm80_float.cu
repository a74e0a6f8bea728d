// For E2M1 and E4M3 codes.
#include "ops/gemm/cuda/weight_only/mma_sm80.cuh"

namespace halfbyte::cuda {

void launch_float_mma(const Queue& queue, const Gemm& gemm, const KernelConfig& config) {
  if (gemm.layout.bits == 4) return launch_mma_for<4, Codes::floats>(queue, gemm, config);
  launch_mma_for<8, Codes::floats>(queue, gemm, config);
}

}  // namespace halfbyte::cuda
