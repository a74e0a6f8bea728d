// For integer codes and dense weights.
#include "ops/gemm/cuda/weight_only/mma_sm80.cuh"

namespace halfbyte::cuda {

void launch_mma(const Queue& queue, const Gemm& gemm, const KernelConfig& config) {
  if (gemm.layout.float_codes) return launch_float_mma(queue, gemm, config);
  with_bits(gemm.layout.bits,
            [&]<int kBits>() { launch_mma_for<kBits, Codes::integers>(queue, gemm, config); });
}

}  // namespace halfbyte::cuda
